# SHIM: call megalite.config.megatron_flags.megatron_differences as below, and delete this file.
from collections.abc import Iterator, Sequence
from typing import Any

from megalite.config.megatron_flags import megatron_differences


def differences(job: Any, flags_without_effect: Sequence[str] = ()) -> Iterator[str]:
    return megatron_differences(
        job.config,
        vocab_size=job.vocab_size,
        pad_id=job.tokenizer.pad if job.tokenizer else None,
        checkpoint_origin=job.source.checkpoint.run.origin if job.source else None,
        resumed=job.resumed is not None,
    )
