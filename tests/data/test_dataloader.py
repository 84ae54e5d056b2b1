import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids

from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.data.collator import Collator
from megalite.data.dataloader import BatchLoader

SAMPLES = [np.array(ids) for ids in ([9, 1, 2, 9, 9, 3, 8, 9], [1, 2, 3, 4, 5, 6, 9, 8], [8, 2, 3, 4, 5, 6, 7, 1])]


def test_masks_and_positions_are_megatrons(llama):
    batch = Collator(llama.plus("--seq-length 7").config, SimpleNamespace(eod=9, pad=None))(SAMPLES)
    for row, sample in enumerate(map(torch.from_numpy, SAMPLES)):
        blocked, loss_mask, positions = _get_ltor_masks_and_position_ids(sample[:-1], 9, True, True, True, True)
        documents = batch["document_ids"][row]
        assert torch.equal((documents[:, None] == documents).tril(), ~blocked[0])
        assert torch.equal(batch["loss_mask"][row], loss_mask.bool())
        assert torch.equal(batch["position_ids"][row], positions)
        assert torch.equal(batch["labels"][row], sample[1:])
    assert batch["document_offsets"].tolist() == [0, 1, 4, 5, 7, 14, 21]
    assert batch["longest_document"].tolist() == [3, 7, 7]


def test_a_datasets_own_documents_get_boundaries_unless_one_is_in_pieces(gpt2):
    collate = Collator(gpt2.without("--eod-mask-loss").config, None)
    batch = collate([{"document_ids": ids} for ids in ([7, 7, 2, 5, 5, 5], [5, 5, 5, 5, 0, 7])])
    assert batch["document_offsets"].tolist() == [0, 2, 3, 6, 10, 11, 12]
    assert batch["longest_document"].tolist() == [3, 4]
    assert "document_offsets" not in collate([{"document_ids": ids} for ids in ([1, 1, 2], [1, 2, 1])])
    assert collate([{"document_ids": 4}, {"document_ids": 9}]).keys() == {"document_ids"}  # of another meaning


def test_padding_has_no_loss_and_keeps_its_id(gpt2):
    batch = Collator(gpt2.plus("--seq-length 7").config, SimpleNamespace(eod=99, pad=8))(SAMPLES)
    assert (~batch["loss_mask"]).nonzero().tolist() == [[0, 5], [1, 6]]
    assert batch["tokens"].tolist() == [sample[:-1].tolist() for sample in SAMPLES]
    assert batch["labels"].tolist() == [sample[1:].tolist() for sample in SAMPLES]


def test_batches_are_read_ahead_on_another_thread_and_errors_come_at_their_step(gpt2):
    threads, read_ahead = set(), threading.Event()

    class Samples:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            threads.add(threading.current_thread())
            if index == 24:
                read_ahead.set()
                raise KeyError(index)
            return np.full(10, index)

    collate = Collator(gpt2.config, SimpleNamespace(eod=96, pad=None))
    loader = BatchLoader(Samples(), collate, gpt2.config, MPU(Layout(), 0, torch.device("cpu")))
    loader.load(0)
    assert read_ahead.wait(60)
    assert [batch.tensors["tokens"][:, 0].tolist() for batch in loader.load(12)][:2] == [[12, 13], [14, 15]]
    with pytest.raises(KeyError):
        loader.load(24)
    loader.close()
    assert threading.current_thread() not in threads
