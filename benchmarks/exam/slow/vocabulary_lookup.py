import random

import torch
from torch import nn


def read_corpus():
    random.seed(0)
    return [[f"w{random.randrange(8000)}" for _ in range(32)] for _ in range(1100)]


def encode(corpus):
    vocabulary = sorted({word for sentence in corpus for word in sentence})
    rows = []
    for sentence in corpus:
        rows.append([vocabulary.index(word) for word in sentence])
    return torch.tensor(rows), len(vocabulary)


def main():
    tokens, size = encode(read_corpus())
    labels = tokens[:, 0] % 2
    model = nn.Sequential(nn.Embedding(size, 16), nn.Flatten(), nn.Linear(32 * 16, 2))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(4):
        for batch in torch.randperm(len(tokens)).split(64):
            loss = nn.functional.cross_entropy(model(tokens[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
