"""`megalite index`: build a job's sample indices in one process, with no model and no GPU."""

from collections.abc import Sequence

from megalite.commands.pretrain import stored_flags
from megalite.config.parsing import parse_job

HELP = """usage: megalite index FLAGS [--world-size N]

Build the sample indices that `megalite pretrain FLAGS` needs, and store them in its cache. FLAGS are the job's own,
which `megalite pretrain --help` lists, and N is its number of ranks."""


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(HELP)
        return
    # As in a dry run, the job is that of --world-size ranks.
    config = parse_job([*argv, "--dry-run"], stored_flags=stored_flags)

    # Imported late, so that --help and flag errors come at once.
    from megalite.checkpoint.resume import find_resume_source, resolve_job
    from megalite.data.builder import build_indices
    from megalite.fs import sigterm_as_interrupt
    from megalite.streams import print_line

    source = find_resume_source(config.checkpoint, warn=print_line)
    job = resolve_job(config, source, print_line, own_data=False)
    assert job.tokenizer is not None
    with sigterm_as_interrupt():
        build_indices(job.data_config, job.tokenizer, job.vocab_size, job.resumed, print_line)
