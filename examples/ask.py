"""Asks a trained model or adapter a question, with transformers and nothing of Shardwright.

python examples/ask.py runs/demo/final "Who are you?"
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer


def answer(folder: str, question: str) -> str:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)  # an adapter needs peft installed
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=60, do_sample=False)
    return str(
        tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    )


if __name__ == "__main__":
    print(answer(sys.argv[1], sys.argv[2]))
