import random
import sqlite3

import torch
from torch import nn

PATIENTS, VISITS = 4000, 10
database = sqlite3.connect(":memory:")
database.execute("CREATE TABLE visits (patient INTEGER, pulse REAL, pressure REAL)")
visits = ((index % PATIENTS, random.random(), random.random()) for index in range(PATIENTS * VISITS))
database.executemany("INSERT INTO visits VALUES (?, ?, ?)", visits)


def history(patient):
    return database.execute("SELECT pulse, pressure FROM visits WHERE patient = ?", (patient,)).fetchall()


def batches(size):
    while True:
        chosen = random.sample(range(PATIENTS), size)
        series = torch.tensor([history(patient) for patient in chosen])
        yield series[:, :-1], series[:, -1]


encoder, head = nn.GRU(2, 32, batch_first=True), nn.Linear(32, 2)
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()])
stream = batches(32)
for _ in range(80):
    past, latest = next(stream)
    loss = nn.functional.mse_loss(head(encoder(past)[1][0]), latest)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
