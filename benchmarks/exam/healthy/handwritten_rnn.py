import torch

torch.manual_seed(0)
inputs, recurrent, outputs = (
    (0.05 * torch.randn(shape)).requires_grad_() for shape in [(64, 256), (256, 256), (256, 64)]
)
text = torch.randn(40, 128, 64)
for _ in range(80):
    hidden, loss = torch.zeros(128, 256), 0
    for t in range(len(text) - 1):
        hidden = torch.tanh(text[t] @ inputs + hidden @ recurrent)
        loss = loss + (hidden @ outputs - text[t + 1]).square().mean()
    loss.backward()
    with torch.no_grad():
        for weight in (inputs, recurrent, outputs):
            weight -= 0.01 * weight.grad
            weight.grad = None
