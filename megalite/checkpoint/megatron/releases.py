"""What Megatron's releases did with their arguments. A checkpoint names no release, so its arguments must tell."""

from collections.abc import Iterator, Mapping
from typing import Any

from megalite.config.flags import flag_name

# What the legacy model computes with, whatever its arguments say.
LEGACY_MODEL = {"rotary_base": 10000, "use_rope_scaling": False, "window_size": None, "qk_layernorm": False}


def since_0_15(args: Mapping[str, Any]) -> bool:
    """It brought the present tokenizers."""
    return any(name in args for name in ("legacy_tokenizer", "tokenizer_metadata", "metadata_path"))


def since_0_19(args: Mapping[str, Any]) -> bool:
    """It brought another builder of the GPT, which passes on more of the arguments."""
    return "dataloader_inter_document_masking" in args


def ignored_arguments(args: Mapping[str, Any], *, legacy: bool) -> Iterator[str]:
    """Warnings of the arguments that never reached Megatron's model."""
    if legacy:
        ignored = [flag_name(name) for name, used in LEGACY_MODEL.items() if args.get(name, used) != used]
        if ignored:
            yield f"Megatron's legacy model ignored the checkpoint's {', '.join(ignored)}, and so does megalite"
        return
    if args.get("position_embedding_type") != "rope":
        return

    # A script other than pretrain_gpt.py may have passed these on, so the stored values stand.
    factor = args.get("rope_scaling_factor", 8)
    if args.get("use_rope_scaling") and factor != 8:
        yield (
            f"the checkpoint's --rope-scaling-factor is {factor}, which Megatron's pretrain_gpt.py ignores, using 8; "
            "if that script trained it, give --rope-scaling-factor 8, or make the factor 8 in an export's config.json"
        )
    interpolation = args.get("rotary_seq_len_interpolation_factor")
    if interpolation not in (None, 1) and not since_0_19(args):
        yield (
            f"the checkpoint's --rotary-seq-len-interpolation-factor is {interpolation}, which Megatron's "
            "pretrain_gpt.py ignores before 0.19; if that script trained it, give the flag the value 1, "
            "or make the factor 1 in an export's config.json"
        )
