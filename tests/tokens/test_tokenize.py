"""`text.Tokenize` and its cache, and the inputs of a model."""

import json
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from documents import WORDS, dataset, pieces_in, texts, tokenizer, tokens_in
from support import ROOT, epoch, plain, real

import stoker
from stoker.storage.cache import cache_folder
from stoker.text import Tokenize, causal_lm_inputs
from stoker.text.encoding import Encoding


@pytest.fixture
def encoded(monkeypatch):
    """The texts that have been tokenised."""
    seen, encode = [], Encoding.encode
    monkeypatch.setattr(Encoding, "encode", lambda self, texts, dtype: seen.extend(texts) or encode(self, texts, dtype))
    return seen


def jsonl(path, lines):
    path.write_text("".join(json.dumps({"text": line, "id": n}) + "\n" for n, line in enumerate(lines)))
    return path


def oracle(lines, made=None, end=(2,)):
    made = made or tokenizer()
    return [n for line in lines for n in (*made.encode(line).ids, *end)]


def shards():
    return sorted((cache_folder() / "tokens").glob("*/*.shard"))


def test_any_form_of_tokenizer_gives_its_ids_untruncated(tmp_path):
    from transformers import PreTrainedTokenizerFast

    (made := tokenizer()).enable_truncation(2)
    made.enable_padding(length=9)
    made.save(str(tmp_path / "tokenizer.json"))
    for given in (made, tmp_path, str(tmp_path / "tokenizer.json"), PreTrainedTokenizerFast(tokenizer_object=made)):
        data = stoker.source([{"body": "w0 w1 w2", "n": 4}]).map(Tokenize(given, "body", eos="</s>"))
        for sample in (data[0], *epoch(data)):
            assert plain(sample) == plain({"body": "w0 w1 w2", "n": 4, "input_ids": np.array([3, 4, 5, 2])})
    assert made.truncation["max_length"] == 2
    assert tokens_in(stoker.source(["w1", b"w2"]).map(Tokenize(made)).pack(4)) == [4, 5]


def test_text_is_tokenised_once_for_every_use(tmp_path, encoded, command):
    path, lines = jsonl(tmp_path / "a.jsonl", texts(2500)), texts(2500)
    tokenizer().save(str(tmp_path / "t.json"))
    assert "tokens of 2,500 documents are kept" in command("index", path, "--tokenizer", "t.json", "--eos", 2)
    data = stoker.open(path).map(Tokenize(tokenizer(), eos=2))
    assert tokens_in(epoch(data.pack(64).batch(50))) == oracle(lines)
    assert sorted(tokens_in(epoch(data.shuffle().bucket(999)))) == sorted(oracle(lines))
    assert sorted(n for side in data.split(0.1) for n in tokens_in(side.pack(999))) == sorted(oracle(lines))
    assert epoch(data.batch(2500, pad=0))[0]["input_ids"].sum() == sum(oracle(lines))
    assert f"{len(oracle(lines)):,} in 2,500" in command("inspect", path, "--tokenizer", "t.json", "--eos", "</s>")
    assert sorted(encoded) == sorted(lines)


def test_a_take_tokenises_little(encoded):
    data = stoker.source(texts(5000)).map(Tokenize(tokenizer(), eos=2))
    assert tokens_in(data.take(3).pack(99)) == oracle(texts(5000)[:3])
    epoch(data.shuffle().take(5))
    assert len(encoded) < 1100


def test_the_cache_is_never_stale(tmp_path):
    def tokens(made=None, eos=2, suffix=""):
        data = stoker.open(path).map(lambda doc: {"text": doc["text"] + suffix + extra.read_text()})
        return tokens_in(data.map(Tokenize(made or tokenizer(), eos=eos)).pack(8))

    (extra := tmp_path / "extra").write_text("")
    path = jsonl(tmp_path / "a.jsonl", ["w1 w2"])
    assert tokens() == [4, 5, 2]
    jsonl(path, ["w1 w3"])
    assert tokens() == [4, 6, 2]
    assert tokens(eos=1) == [4, 6, 1]
    assert tokens(tokenizer(WORDS[::-1])) == [51, 49, 2]
    assert tokens(suffix=" w0") == [4, 6, 3, 2]
    extra.write_text(" w9")
    assert tokens() == [4, 6, 12, 2]


def test_a_change_between_epochs_is_followed():
    settings = {"word": "w1"}
    data = stoker.source([0]).map(lambda _: settings["word"]).map(Tokenize(tokenizer())).pack(2)
    assert tokens_in(epoch(data)) == [4]
    settings["word"] = "w2"
    with pytest.warns(stoker.StokerWarning, match="have changed"):
        assert tokens_in(epoch(data)) == [5]


@pytest.mark.parametrize("draw", [lambda _, rng: rng.choice(WORDS), lambda _: random.choice(WORDS)])
def test_random_text_is_not_kept(draw):
    with stoker.Loader(stoker.source(range(20)).map(draw, Tokenize(tokenizer())).pack(20)) as loader:
        assert tokens_in(loader) != tokens_in(loader)
    assert not shards()


def test_a_damaged_or_deleted_cache_does_no_harm(encoded):
    def data():
        return stoker.source(texts(2100)).map(Tokenize(tokenizer(), eos=2)).pack(512)

    len(data())
    first, second, _ = shards()
    first.write_bytes(first.read_bytes()[2:])
    second.write_bytes(second.read_bytes()[:-300] + bytes(300))
    assert tokens_in(rows := data()) == oracle(texts(2100))
    assert len(encoded) == 2100 + 2048
    shutil.rmtree(cache_folder())
    assert tokens_in(rows) == oracle(texts(2100))


def test_without_a_cache_folder_only_packing_fails(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "file"))
    assert epoch(stoker.source(["w1"]).map(Tokenize(tokenizer())))[0]["input_ids"].tolist() == [4]
    with pytest.raises(OSError, match="STOKER_CACHE"):
        len(stoker.source(["w1"]).map(Tokenize(tokenizer())).pack(2))
    assert tokens_in(stoker.source(["w1"]).map(Tokenize(tokenizer(), cache=False)).pack(2)) == [4]


RANK = """
import os, sys
import stoker
from documents import texts, tokenizer
from stoker.data.sequences.shards import Shard

write = Shard.write

def reporting(shard, path):
    print(path.stem, flush=True)
    sys.stdin.readline()
    write(shard, path)

Shard.write = reporting
len(stoker.source(texts(6000)).map(stoker.text.Tokenize(tokenizer(), eos=2)).pack(64))
"""


@pytest.mark.slow
def test_ranks_share_the_work_and_take_up_that_of_a_killed_one(encoded):
    """So no rank waits idle for another until the job times out."""

    def start():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", RANK], cwd=ROOT / "tests", **pipes)

    with start() as first:
        assert first.stdout.readline() == "000000\n"
        print(file=first.stdin, flush=True)
        assert first.stdout.readline() == "000001\n"  # it has written one shard, and holds the locks of two
        with start() as second:
            assert second.stdout.readline() == "000003\n"
            first.send_signal(signal.SIGKILL)
            assert second.communicate()[0].split() == ["000004", "000005", "000001", "000002"]
    data = stoker.source(texts(6000)).map(Tokenize(tokenizer(), eos=2)).pack(4096)
    assert tokens_in(data) == oracle(texts(6000))
    assert not encoded


def test_workers_read_the_cache(either_start):
    data = stoker.source(texts(50)).map(Tokenize(tokenizer(), eos=2)).shuffle()
    for each in (data.pack(32).batch(2), data.bucket(64)):
        assert plain(epoch(each, workers=1, processes=True)) == plain(list(each))


def test_a_stream_is_tokenised_as_it_is_read():
    class Lines:
        def __iter__(self):
            return iter(texts(30))

    assert tokens_in(epoch(stoker.source(Lines()).map(Tokenize(tokenizer(), eos=2)).pack(8))) == oracle(texts(30))


@pytest.mark.parametrize("bad", [{"text": None}, {"txt": "w1"}, {"text": "\ud800"}])
def test_a_bad_text_is_named_or_skipped_in_every_run(bad):
    for _ in range(2):
        data = stoker.source([{"text": "w1"}, bad, {"text": "w2"}]).map(Tokenize(tokenizer())).pack(4)
        with pytest.raises(stoker.StokerError, match=r"sample 1: it.* 'text'"):
            epoch(data)
        assert pieces_in(epoch(data, on_error="skip")) == [[[4], [5]]]


def test_mistakes_are_explained(tmp_path):
    for arguments, message in {
        (print,): "fast Hugging Face",
        (tmp_path,): "Cannot load",
        (tokenizer(), "text", "<eos>"): "no token",
    }.items():
        with pytest.raises(ValueError, match=message):
            Tokenize(*arguments)
    with pytest.raises(stoker.StokerError, match=r"no field 'text', only \['body'\]"):
        len(stoker.source([{"body": "a"}] * 5).map(Tokenize(tokenizer())).pack(4))


def test_a_text_gets_one_start_token():
    data = stoker.source(["w1", "<s> w1"])
    assert tokens_in(data.map(Tokenize(tokenizer(start=True))).pack(8)) == [1, 4, 1, 4]
    assert tokens_in(data.map(Tokenize(tokenizer(start=True), special_tokens=False)).pack(8)) == [4, 1, 4]


def test_ids_past_16_bits_do_not_wrap():
    made = tokenizer([f"w{n}" for n in range(65533)])
    assert tokens_in(stoker.source(["w65532"]).map(Tokenize(made, eos=65536)).pack(2)) == [65535, 65536]
    made.add_tokens(["new"])
    assert tokens_in(stoker.source(["new"]).map(Tokenize(made)).pack(2)) == [65536]


def test_the_end_token_is_learnt_though_it_also_pads():
    data = stoker.source(["w1 w2", "w3"])
    inputs = causal_lm_inputs(data.map(Tokenize(tokenizer(), eos=2)).pack(7, pad=2).batch(1)[0])
    assert inputs["labels"].tolist() == [[-100, 5, 2, -100, 2, -100, -100]]
    assert inputs["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0, 1]]
    assert (inputs["cu_seq_lens_q"].tolist(), inputs["cu_seq_lens_k"].dtype) == ([0, 3, 5, 7], torch.int32)
    for eos in (None, 2):
        text = stoker.Loader(data.map(Tokenize(tokenizer(start=True), eos=eos)).pack(7)).explain()
        assert ("cannot learn to stop" in text) == (eos is None)


def test_the_inputs_are_those_of_transformers_own_collator():
    from transformers import DataCollatorWithFlattening

    docs = [{"input_ids": each["input_ids"].tolist()} for each in dataset([3, 4, 2, 5])]
    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(docs)
    ours = causal_lm_inputs(list(stoker.source(docs).pack(7)))
    assert {name: np.ravel(ours[name]).tolist() for name in theirs} == {
        n: np.ravel(v).tolist() for n, v in theirs.items()
    }
    with pytest.raises(ValueError, match="remove_unused_columns"):
        causal_lm_inputs(docs)
    with pytest.warns(stoker.StokerWarning, match="no label"):
        causal_lm_inputs(stoker.source([{"input_ids": [1, 2], "labels": [1, -100]}]).pack(2)[0])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_loss_on_packed_rows_is_that_on_the_documents_one_by_one(family, attention):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model(family, vocab_size=64, initializer_range=0.5, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()

    def with_labels(doc):
        return doc | {
            "labels": np.where(np.arange(len(doc["input_ids"])) < len(doc["text"]) % 3, -100, doc["input_ids"])
        }

    docs = stoker.source(texts(12)).map(Tokenize(tokenizer(), eos=2), with_labels)
    [inputs] = epoch(docs.shuffle().pack(24, "best_fit", pad=2).batch(99).map(causal_lm_inputs))
    losses, counts = [], []
    with torch.no_grad():
        for doc in docs:
            ids, labels = (torch.tensor(doc[name])[None] for name in ("input_ids", "labels"))
            if count := int((labels[0, 1:] != -100).sum()):
                losses.append(float(model(ids, labels=labels).loss))
                counts.append(count)
        expected = pytest.approx(np.average(losses, weights=counts), abs=1e-5)
        assert float(model(**inputs).loss) == expected
        # With a mask, the documents of a row attend to each other.
        assert float(model(**inputs, attention_mask=torch.ones_like(inputs["labels"])).loss) != expected


def test_real_text_is_packed_and_bucketed_with_little_waste():
    from tokenizers import Tokenizer, models, pre_tokenizers

    lines = [
        json.loads(line)["text"]
        for path in sorted(real("text").glob("*.jsonl"))
        for line in path.open(encoding="utf-8")
    ]
    made = Tokenizer(models.WordLevel({"?": 0}, "?"))  # words and marks come in much the lengths that tokens do
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    data = stoker.source(lines).map(Tokenize(made, eos=1)).shuffle()
    assert (data.pack(2048, "best_fit").batch(999)[0]["segment_ids"] == 0).mean() < 0.01
    masks = [batch["attention_mask"].ravel() for batch in data.bucket(16384, long="split")]
    assert np.concatenate(masks).mean() > 0.95
