"""TRL's SFTTrainer with accumulation and evaluation, on rows of several lengths. An epoch ends in a short step."""

import os

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

from support.steering import gate, reached

ROWS, EPOCHS = 44, 2
if "ZERO_STAGE" in os.environ:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes half a minute to build
torch.manual_seed(0)
words = Tokenizer(models.WordLevel({str(number): number for number in range(32)}, unk_token="0"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
rows = Dataset.from_dict({"input_ids": [torch.randint(2, 32, (5 + row % 7,)).tolist() for row in range(ROWS)]})
zero = {
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
}
arguments = SFTConfig(
    use_cpu=True,
    bf16=False,
    ddp_backend="gloo",
    deepspeed=zero if "ZERO_STAGE" in os.environ else None,
    num_train_epochs=EPOCHS,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=3,
    include_num_input_tokens_seen="all",
    optim="adamw_torch",
    eval_strategy="steps",
    eval_steps=3,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = SFTTrainer(
    model, arguments, train_dataset=rows, eval_dataset=rows.select(range(8)), processing_class=tokenizer
)
trainer.train()
state = trainer.state
losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
reached("done", steps=state.global_step, samples=ROWS * EPOCHS, tokens=state.num_input_tokens_seen, loss=losses[-1])
gate()
