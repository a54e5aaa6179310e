"""The two examples for language models, in their quick form."""

import json
import re
import runpy
import sys

import pytest
from documents import texts, tokenizer
from support import ROOT, TORCHRUN, free_port, python

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example in this process, and returns what it prints."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--quick", *map(str, arguments)])
        runpy.run_path(f"{ROOT}/examples/{name}_job.py")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_gpt_that_two_ranks_began_goes_on_as_if_one_had(run, tmp_path, monkeypatch):
    for seed, name in enumerate("ab"):
        write(tmp_path / f"{name}.jsonl", [{"text": text} for text in texts(60, seed=seed)])
    tokenizer().save("t.json")
    data = "a.jsonl", "b.jsonl", "--weights", 3, 1, "--tokenizer", "t.json", "--eos", "</s>"
    begun = python(*TORCHRUN, ROOT / "examples/gpt_job.py", "--quick", *data, "--steps", 3, cwd=tmp_path)
    assert "Part 0 has 75.0%" in begun.stdout, begun.stderr
    losses = []
    for checkpoint, steps in {"gpt.pt": 4, "unbroken.pt": 7}.items():
        alone = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        for name, value in alone.items():
            monkeypatch.setenv(name, str(value))
        printed = run("gpt", *data, "--steps", 7, "--checkpoint", checkpoint)
        assert f"in {steps} steps" in printed
        losses.append(float(re.search(r"step 7: loss (\S+)", printed)[1]))
    assert losses[0] == pytest.approx(losses[1], abs=2e-4)


def test_fine_tuning_learns_the_answers(run, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    config = LlamaConfig(
        vocab_size=53, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    LlamaForCausalLM(config).save_pretrained("tiny")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer(start=True), eos_token="</s>").save_pretrained("tiny")
    write(tmp_path / "pairs.jsonl", [{"prompt": text, "answer": "w1 w2"} for text in texts(100)])
    printed = run("finetune", "pairs.jsonl", "--model", "tiny", "--learning-rate", 0.03)
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", printed).groups())
    assert after < 1.5 < 3.5 < before  # the prompts are noise, so their loss could not fall
