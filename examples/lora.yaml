# LoRA on 2 shards x 2 context-parallel ranks: shardwright train --config examples/lora.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/chat.jsonl
eval-data: examples/chat_eval.jsonl
eval-every: 20
out: runs/lora

lora-rank: 8
lora-alpha: 32

lr: 1e-4
warmup-steps: 5
lr-schedule: cosine
clip: 1
steps: 60

seq-len: 96
global-batch: 8
micro-batch: 2

nproc: 4
context-parallel: 2
