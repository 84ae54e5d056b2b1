"""PREFIX.megalite.json: which tokenizer made a dataset, and which markers it put around each text."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from megalite.config.data import DataConfig
from megalite.config.flags import refuse
from megalite.data.indexed_dataset import IndexedDataset, Prefix
from megalite.data.tokenizer import NULL_NAME, Tokenizer
from megalite.fs import Staging

VERSION = 1
SUFFIX = ".megalite.json"


@dataclass(frozen=True, kw_only=True)
class Provenance:
    tokenizer: str  # its name, for messages
    identity: str
    vocab_size: int
    end_id: int | None
    # These two are None where merged datasets disagreed.
    added_ids: list[int] | None  # what the tokenizer itself adds to every text, such as a start token
    append_eod: bool | None

    @classmethod
    def of(cls, tokenizer: Tokenizer, append_eod: bool) -> "Provenance":
        return cls(
            tokenizer=tokenizer.name,
            identity=tokenizer.identity,
            vocab_size=tokenizer.vocab_size,
            end_id=tokenizer.end_id,
            added_ids=tokenizer.encode(""),
            append_eod=append_eod,
        )

    @property
    def description(self) -> str:
        return f"{self.tokenizer}, with {self.vocab_size:,} ids, end token {self.end_id} and hash {self.identity[:8]}"

    @property
    def markers(self) -> str:
        if self.added_ids is None or self.append_eod is None:
            return "markers that differ among its parts"
        own = f"the ids {self.added_ids}" if self.added_ids else "nothing"
        return f"{own} added by the tokenizer, and {'an' if self.append_eod else 'no'} end token appended"


def write_provenance(prefix: Prefix, provenance: Provenance) -> None:
    """After the dataset is in place. Until then an older record is stale, and so does no harm."""
    dataset = IndexedDataset(prefix)
    content = {"version": VERSION, "content": dataset.fingerprint, **dataclasses.asdict(provenance)}
    with Staging() as staging:
        staging.create(Path(dataset.prefix + SUFFIX)).write(json.dumps(content, indent=1).encode() + b"\n")


def read_provenance(dataset: IndexedDataset) -> Provenance | None:
    """None if there is no record, if it cannot be understood, or if the dataset was written again without one."""
    try:
        content = json.loads(Path(dataset.prefix + SUFFIX).read_bytes())
        if (content.pop("version"), content.pop("content")) == (VERSION, dataset.fingerprint):
            return Provenance(**content)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return None


def check_provenance(
    datasets: Sequence[IndexedDataset], tokenizer: Tokenizer, config: DataConfig, report: Callable[[str], None]
) -> None:
    records = {dataset.prefix: record for dataset in datasets if (record := read_provenance(dataset))}
    foreign = {record.identity: (prefix, record) for prefix, record in records.items()}  # one example of each
    problems = []
    for prefix, record in (example for identity, example in foreign.items() if identity != tokenizer.identity):
        fact = f"{prefix} was made by another tokenizer ({record.description}) than this job's "
        fact += f"({Provenance.of(tokenizer, False).description})"
        # NullTokenizer stands for any tokenizer whose ids are at hand. It can be wrong only about the end token.
        stands_in = (record.tokenizer == NULL_NAME) != (tokenizer.name == NULL_NAME)
        if stands_in and record.end_id == tokenizer.end_id:
            continue
        if config.allow_tokenizer_mismatch or (stands_in and not config.needs_eod):
            report(f"warning: {fact}")
        else:
            problems.append(f"{fact}; give that tokenizer, or add --allow-tokenizer-mismatch")
    refuse(problems)

    if len(markers := {record.markers: prefix for prefix, record in records.items()}) > 1:
        report("warning: " + "; ".join(f"{prefix} has {rule}" for rule, prefix in markers.items()))
    unmarked = [p for p, r in records.items() if r.append_eod is False and r.end_id not in (r.added_ids or ())]
    if unmarked and config.needs_eod:
        report(f"warning: --eod-mask-loss and the --reset flags look for end tokens, and {unmarked[0]} was given none")
