"""Lightning's automatic optimization with accumulation, a sanity check and validation."""

import language
import lightning
import torch
from torch.utils.data import DataLoader

from support.steering import gate, reached

ACCUMULATION = 3
losses, samples = [], []


class Language(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = language.Tiny()

    def training_step(self, batch):
        loss = self.network(batch)
        self.log("loss", loss, sync_dist=True)
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        losses.append(self.trainer.callback_metrics["loss"].item())
        samples.append(len(batch) * self.trainer.world_size)

    def validation_step(self, batch):
        self.log("validation loss", self.network(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.manual_seed(0)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, accumulate_grad_batches=ACCUMULATION, **quiet)
trainer.fit(Language(), DataLoader(language.rows(92), batch_size=4), DataLoader(language.rows(40), batch_size=4))
loss = sum(losses[-ACCUMULATION:]) / ACCUMULATION
reached("done", steps=trainer.global_step, samples=sum(samples), tokens=sum(samples) * language.LENGTH, loss=loss)
gate()
