"""DeepSpeed ZeRO with micro-batches and clipping: python deepspeed_zero.py STAGE"""

import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from toy import BUG, RANK, WORLD, Decoder, batches, cross_entropy, start

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it takes minutes to compile
start()
model = Decoder()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 6 // WORLD,
    "gradient_clipping": 0.5,
    "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 5000},
}
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

for inputs, labels in batches(RANK, WORLD):
    for x, y in zip(inputs.split(2), labels.split(2), strict=True):
        loss = cross_entropy(engine(x), y)
        engine.backward(loss / WORLD if BUG == "averaged_twice" else loss)
        engine.step()
