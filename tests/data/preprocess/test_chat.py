"""Conversations get the ids and the mask of transformers' `apply_chat_template`, and train like any corpus."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from megalite.data.indexed_dataset import IndexedDataset
from megalite.errors import UserError
from tests.support.data import failure, file_bytes, run, stored, write_dataset
from tests.support.jobs import CP2, MTP, PP2, TP2, assert_same_run
from tests.support.reference_gpt import ReferenceGPT, untidy_values
from tests.support.text import huggingface_folder

TEMPLATE = """{{ bos_token }}{% if tools %}tools: {{ tools | tojson }}{% endif %}
{%- for message in messages %}{{ message.role }}:
{% if message.role == 'assistant' %}[[{{ message.content }}
{%- if 'tool_calls' in message %}{{ message.tool_calls | tojson }}{% endif %}{{ eos_token }}]]
{%- else %}{{ message.content }}{{ eos_token }}{% endif %}{% endfor %}
{%- if add_generation_prompt %}assistant:
{% endif %}"""
TAGGED = TEMPLATE.replace("[[", "{% generation %}").replace("]]", "{% endgeneration %}")
PLAIN = TEMPLATE.replace("[[", "").replace("]]", "")


def chat(*contents):
    roles = ["user", "assistant"] * 2
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "fox"}]}
RECORDS = [
    {"messages": chat("the quick", "fox")},
    {"messages": [{"role": "system", "content": "naïve"}, *chat("日本語?", " 🙂 yes", "the quick", "the quick")]},
    {"messages": chat("no answer")},
    {"messages": [*chat("it's 1234"), CALL], "tools": [{"name": "fox"}]},
]


@pytest.fixture
def preprocess(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    huggingface_folder(tmp_path, eos_token="</s>", chat_template=PLAIN)
    Path("tagged.jinja").write_text(TAGGED)
    Path("in.jsonl").write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS))
    tokenizer = ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", tmp_path]
    return ["preprocess", "--chat", "--input", "in.jsonl", "--output-prefix", "out", *tokenizer]


def ids_and_masks(prefix="out_messages_document"):
    dataset = IndexedDataset(prefix)
    return stored(prefix), [mask.astype(int).tolist() for mask in dataset.read_loss_mask(range(len(dataset)))]


def from_transformers(name, records, template):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"chat_template": template, "return_dict": True, "return_assistant_tokens_mask": True}
    results = [tokenizer.apply_chat_template(each["messages"], each.get("tools"), **options) for each in records]
    return [result["input_ids"] for result in results], [result["assistant_masks"] for result in results]


@pytest.mark.parametrize("flags", [[], ["--chat-template", "tagged.jinja"]])
def test_the_mask_is_that_of_transformers_with_or_without_tags(preprocess, tmp_path, capsys, flags):
    run(*preprocess, *flags)
    assert "warning: 1 of the conversations have no turn of the assistant" in capsys.readouterr().out
    expected = from_transformers(tmp_path, RECORDS, TAGGED)
    assert ids_and_masks() == expected
    assert [any(mask) for mask in expected[1]] == [True, True, False, True]


@pytest.mark.slow
def test_a_published_template(preprocess):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        import transformers

        template = transformers.AutoTokenizer.from_pretrained(name).chat_template
    except OSError as error:
        pytest.skip(f"the Hugging Face Hub did not supply {name}: {str(error)[:200]}")
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    answer = "{{'<|im_start|>assistant\n'}}{% generation %}{{message['content'] + '<|im_end|>\n'}}{% endgeneration %}"
    assert turn in template
    tagged = template.replace(turn, f"{{% if message['role'] == 'assistant' %}}{answer}{{% else %}}{turn}{{% endif %}}")
    run(*preprocess, "--tokenizer-model", name)
    assert ids_and_masks() == from_transformers(name, RECORDS, tagged)


def test_files_as_users_save_them_give_the_clean_result(preprocess):
    import pyarrow.parquet

    run(*preprocess)
    expected = ids_and_masks()
    Path("windows.jsonl").write_bytes(Path("in.jsonl").read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    Path("array.json").write_text(json.dumps(RECORDS, indent=2))
    Path("windows.jinja").write_bytes(TAGGED.replace("\n", "\r\n").encode("utf-8-sig"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"tools": None} | each for each in RECORDS]), "in.parquet")
    for name in ("windows.jsonl", "array.json", "in.parquet"):
        run(*preprocess, "--input", name, "--chat-template", "windows.jinja")
        assert ids_and_masks() == expected, name


def test_megatron_reads_the_ids_and_the_mask_follows_partitions_and_merges(preprocess, capsys):
    from megatron.core.datasets.indexed_dataset import IndexedDataset as Megatrons

    run(*preprocess)
    ids, masks = ids_and_masks()
    megatrons = Megatrons("out_messages_document")  # its sequences are views of a file that it keeps mapped
    assert [sequence.tolist() for sequence in megatrons[:]] == ids
    run(*preprocess, "--output-prefix", "parts/a", "--partitions", 2, "--append-eod")
    write_dataset("parts/b", [[5, 6]], 281)
    run("merge", "--input", "parts", "--output-prefix", "all")
    order = [0, 2, 1, 3]
    assert ids_and_masks("all") == (
        [*([*ids[n], 0] for n in order), [5, 6]],
        [*([*masks[n], 0] for n in order), [1, 1]],
    )
    run("inspect", "out_messages_document", "--document", 0, *preprocess[-4:])
    assert capsys.readouterr().out.endswith("with a loss: 'fox<end of document>'\n")
    write_dataset("all", [[1]], 281)
    assert IndexedDataset("all").loss_mask is None


@pytest.mark.parametrize(
    ("record", "flags", "message"),
    [
        ({"messages": "hi"}, [], "line 1: 'messages' must be a list of messages"),
        ({"messages": [{"from": "human", "value": "hi"}]}, [], "must be a list of messages"),
        ({"messages": [{"role": "user", "text": "hi"}]}, [], "message 1 has no content"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, [], "content of message 1 must be a string"),
        ({"messages": chat("\ud800", "a")}, [], "lone surrogate"),
        ({"conversations": []}, [], "no key 'messages'; --json-keys can name 'conversations'"),
        ({"messages": [{"role": "gpt", "content": "hi"}]}, [], "line 1: it has the roles gpt, but only 'assistant'"),
        ({"messages": chat("hi")}, [], "no message has the role assistant"),
        ({"messages": chat("a", "b")[1:]}, [], "begins with the assistant"),
        (RECORDS[0], ["--chat-template", "absent"], "the chat template absent: No such file"),
        (RECORDS[0], ["--chat-template", "broken"], "the chat template fails"),
        (RECORDS[1], ["--chat-template", "counting"], "writes message 3 otherwise when more follows"),
        (RECORDS[0], ["--tokenizer-type", "NullTokenizer", "--vocab-size", 9], "--chat needs a tokenizer.json"),
    ],
)
def test_bad_input_gets_one_message_and_loses_nothing(preprocess, capsys, record, flags, message):
    run(*preprocess)
    before = file_bytes("out_messages_document"), ids_and_masks()
    Path("in.jsonl").write_text(json.dumps(record))
    Path("broken").write_text("{% for %}")
    Path("counting").write_text("{{ messages | length }}" + PLAIN)
    error = failure(capsys, *preprocess, *flags)
    assert message in error
    assert error.count("\n") == 1
    assert (file_bytes("out_messages_document"), ids_and_masks()) == before


def test_a_mask_of_version_1_is_read_and_a_damaged_one_is_not(tmp_path):
    samples = Path(__file__).parents[1]
    assert ids_and_masks(samples / "sample_messages_document") == ([[1, 7, 8, 0], [1, 9, 0]], [[0, 0, 1, 1], [0, 1, 1]])
    for path in samples.glob("sample_messages_document.*"):
        shutil.copy(path, tmp_path)
    mask = tmp_path / "sample_messages_document.megalite.mask"
    content = mask.read_bytes()
    newer = content.replace(b"MASK\1", b"MASK\2")
    for damaged, message in ((content[:-1], "covers 6 tokens"), (b"", "not a loss mask"), (newer, "a newer megalite")):
        mask.write_bytes(damaged)
        with pytest.raises(UserError, match=message):
            IndexedDataset(tmp_path / "sample_messages_document")


class MaskedReference(ReferenceGPT):
    def counted(self, sample):
        return torch.as_tensor(sample.has_loss[1:]) if isinstance(sample, tuple) else super().counted(sample)


@pytest.fixture
def job(gpt2, preprocess, tmp_path):
    run(*preprocess)
    tokenizer = " ".join(map(str, preprocess[-4:]))
    job = gpt2.without("--eod-mask-loss").plus(f"{tokenizer} --vocab-size 280 --seq-length 8 --fp64")
    return job.plus(f"--data-path {tmp_path}/out_messages_document")


def test_only_the_assistant_is_trained_on_in_a_blend(job, corpus, tmp_path):
    job = job.without("--split 80,10,10").plus(f"{MTP} --data-path --valid-data-path {tmp_path}/out_messages_document")
    job = job.plus(f"--train-data-path 2 {tmp_path}/out_messages_document 1 {corpus}")
    # Every window of the joined conversations, with what transformers says has a loss.
    ids, masks = from_transformers(tmp_path, RECORDS, TAGGED)
    pairs = [(ids[a] + ids[b] + ids[c], masks[a] + masks[b] + masks[c]) for a, b, c in np.ndindex(4, 4, 4)]
    windows = {(*text[n : n + 9], *mask[n : n + 9]) for text, mask in pairs for n in range(len(text) - 8)}
    masked = [sample for sample in map(job.samples()[0].__getitem__, range(36)) if isinstance(sample, tuple)]
    assert len(masked) == 24
    assert all((*sample.tokens, *sample.has_loss) in windows for sample in masked)
    assert_same_run(job.plus(f"{TP2} {CP2} {PP2}").record(), job.reference(untidy_values, MaskedReference))


def test_turns_are_not_taken_for_documents_and_a_lost_mask_is_noticed(job, tmp_path):
    job = job.plus("--split 1 --train-iters 1")
    with pytest.raises(UserError, match="hide each prompt from its answer"):
        job.plus("--reset-attention-mask").train()
    assert "warning" not in job.plus("--dataloader-inter-document-masking").train()
    (tmp_path / "out_messages_document.megalite.mask").unlink()
    assert "so the prompts have a loss too" in job.train()
