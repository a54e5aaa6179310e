import tempfile

import lightning
import torch
from torch import nn


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))

    def training_step(self, batch, index):
        x, y = batch
        loss = nn.functional.mse_loss(self.net(x), y)
        for name, parameter in self.named_parameters():
            self.logger.experiment.add_histogram(name, parameter, self.global_step)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


data = torch.utils.data.TensorDataset(torch.randn(12800, 128), torch.randn(12800, 1))
with tempfile.TemporaryDirectory() as folder:
    trainer = lightning.Trainer(max_epochs=2, default_root_dir=folder, enable_progress_bar=False)
    trainer.fit(Regressor(), torch.utils.data.DataLoader(data, 128))
