"""Fine-tuning with Hugging Face's Trainer on packed rows. The model learns the answers, and not the prompts.

python examples/finetune_job.py pairs.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import stoker
from stoker.text import Tokenize, causal_lm_inputs


def with_labels(pair):
    prompt, answer = pair["prompt_ids"], pair["answer_ids"]
    return {"input_ids": np.append(prompt, answer), "labels": np.append(np.full_like(prompt, -100), answer)}


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", help="JSON Lines with the fields `prompt` and `answer`")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--learning-rate", type=float, default=5e-5)
parser.add_argument("--out", default="finetuned")
parser.add_argument("--quick", action="store_true", help="short rows")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
pairs = stoker.open(options.data).map(
    Tokenize(tokenizer, "prompt", output="prompt_ids"),
    Tokenize(tokenizer, "answer", tokenizer.eos_token_id, special_tokens=False, output="answer_ids"),
    with_labels,
)
train, held_out = pairs.shuffle().pack(64 if options.quick else 1024, "best_fit", long="drop").split(0.1)
print(stoker.Loader(train).explain())

arguments = TrainingArguments(
    options.out,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    learning_rate=options.learning_rate,
    # The Trainer takes rows by index. So the epochs stand one after another, each packed anew, and it reads them once.
    num_train_epochs=1,
    train_sampling_strategy="sequential",
    remove_unused_columns=False,  # or it would take segment_ids away
    report_to="none",
)
model = AutoModelForCausalLM.from_pretrained(options.model)
trainer = Trainer(model, arguments, causal_lm_inputs, train.repeat(options.epochs), held_out, tokenizer)
before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
trainer.save_model()
