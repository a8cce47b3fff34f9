"""transformers' Trainer, with accumulation, a warm-up, and sequences of unequal length."""

import tempfile

import torch
import transformers
from toy import BUG, WORLD

torch.manual_seed(0)
config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=24, n_layer=2, n_head=2)
model = transformers.GPT2LMHeadModel(config)
data = []
for length in torch.randint(4, 12, (48,)):
    tokens, mask = torch.randint(50, (12,)), torch.arange(12) < length
    labels = tokens.masked_fill(~mask, -100)
    data.append({"input_ids": tokens, "attention_mask": mask.long(), "labels": labels})

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo" if WORLD > 1 else None,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4 // WORLD,
        average_tokens_across_devices=BUG != "mean_of_means",
        learning_rate=0.01,
        warmup_steps=1,
        max_steps=4,
        save_strategy="no",
        report_to=[],
    )
    transformers.Trainer(model, arguments, train_dataset=data).train()
