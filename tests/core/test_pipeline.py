import itertools
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalite.config.pipeline import Pipeline, PipelineConfig
from megalite.core.pipeline.partition import split_units
from megalite.core.pipeline.program import (
    Receive,
    Send,
    add_communication,
    equal_durations,
    producer_of,
    simulate,
)
from megalite.core.pipeline.schedules import Action, ActionType, forward_schedule, training_schedule


def completes(programs, stages):
    """On the strictest reading of NCCL: one queue for each rank, no tags and no buffering."""
    queues, known, movable = (
        [deque(program) for program in programs],
        [set() for _ in programs],
        set(range(len(programs))),
    )
    while movable:
        queue = queues[rank := movable.pop()]
        while queue:
            if isinstance(action := queue[0], Action):
                assert (source := producer_of(action, stages)) is None or source in known[rank]
                known[rank].add(queue.popleft())
                continue
            other = queues[action.peer]
            if not other or isinstance(other[0], Action | type(action)) or other[0].peer != rank:
                break
            assert other.popleft().source == queue.popleft().source, "two messages were swapped"
            sender, receiver = (rank, action.peer) if isinstance(action, Send) else (action.peer, rank)
            assert action.source in known[sender]
            known[receiver].add(action.source)
            movable.add(action.peer)
    return not any(queues)


def check(pipeline, microbatches):
    stages = len(pipeline.stage_ranks)
    passes = list(ActionType) if pipeline.schedule.startswith("zb") else [ActionType.FORWARD, ActionType.BACKWARD]
    for make, wanted in ((training_schedule, passes), (forward_schedule, [ActionType.FORWARD])):
        schedule = make(pipeline, microbatches)
        assert sorted(itertools.chain(*schedule)) == sorted(
            itertools.product(wanted, range(stages), range(microbatches))
        )
        assert {x.stage: rank for rank, actions in enumerate(schedule) for x in actions} == dict(
            enumerate(pipeline.stage_ranks)
        )
        assert completes(add_communication(schedule), stages)


def shapes(ranks):
    interleaved = [
        Pipeline("interleaved", ranks, chunks, group) for chunks, group in ((2, None), (3, None), (2, ranks + 1))
    ]
    return [Pipeline("1f1b", ranks), Pipeline("zb-h1", ranks), Pipeline("zb-v", ranks, 2), *interleaved]


def test_no_small_program_can_hang():
    for ranks, microbatches in itertools.product(range(2, 6), range(1, 14)):
        for pipeline in shapes(ranks):
            check(pipeline, microbatches)


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(2, 64).flatmap(lambda ranks: st.sampled_from(shapes(ranks))), st.integers(1, 140))
def test_no_drawn_program_can_hang(pipeline, microbatches):
    check(pipeline, microbatches)


@pytest.mark.parametrize("pipeline", shapes(64), ids=str)
def test_no_program_of_64_ranks_can_hang(pipeline):
    check(pipeline, 67)


def test_receiving_just_before_use_would_hang():
    programs = []
    for actions in training_schedule(Pipeline("1f1b", 2), 3):
        programs.append([])
        for action in actions:
            peer, source = 1 - action.stage, producer_of(action, 2)
            programs[-1] += [Receive(source, peer), action] if source else [action, Send(action, peer)]
    assert not completes(programs, 2)


def test_a_receive_is_posted_by_the_time_of_its_send():
    """So the message travels beside the pass that its receiver is then running."""
    for pipeline in shapes(4):
        schedule = training_schedule(pipeline, 9)
        spans = simulate(schedule, equal_durations(schedule))
        for program in add_communication(schedule):
            clock = 0
            for action in program:
                clock = spans[action].end if isinstance(action, Action) else clock
                assert not isinstance(action, Receive) or clock <= spans[action.source].end


def bubble(schedule, spans):
    """The time for which the busiest rank idles, over the time for which it works."""
    work = max(sum(spans[action].end - spans[action].start for action in actions) for actions in schedule)
    return max(span.end for span in spans.values()) / work - 1


def peak_held(actions, saved, delayed):
    """The most that a rank holds, if a microbatch leaves `saved(stage)` until B and `delayed(stage)` until W."""
    splits = any(action.type is ActionType.WGRAD for action in actions)

    def change(action):
        for_wgrad = delayed(action.stage) if splits else 0
        changes = {
            ActionType.FORWARD: saved(action.stage),
            ActionType.BACKWARD: for_wgrad - saved(action.stage),
            ActionType.WGRAD: -for_wgrad,
        }
        return changes[action.type]

    return max(itertools.accumulate(map(change, actions)))


def measures(pipeline, microbatches):
    """The bubble, and the most activations on a rank, in microbatches of a rank's layers. W keeps all of them."""
    schedule = training_schedule(pipeline, microbatches)
    held = [peak_held(actions, lambda _: 1, lambda _: 1) / pipeline.chunks for actions in schedule]
    return bubble(schedule, simulate(schedule, equal_durations(schedule))), max(held)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8, 16])
def test_bubbles_and_memory_are_the_published_ones(ranks):
    microbatches = 2 * ranks
    plain = (ranks - 1) / microbatches
    assert measures(Pipeline("1f1b", ranks), microbatches) == pytest.approx((plain, ranks))
    for chunks in (2, 3, 4):
        memory = ranks * (1 + (ranks - 1) / (ranks * chunks))
        assert measures(Pipeline("interleaved", ranks, chunks), microbatches) == pytest.approx((plain / chunks, memory))
    assert measures(Pipeline("zb-h1", ranks), microbatches) == pytest.approx((plain / 3, ranks))
    # No rank of a V ever waits, once the first microbatch has reached it.
    assert measures(Pipeline("zb-v", ranks, 2), microbatches) == pytest.approx((plain / 6, ranks))
    schedule = training_schedule(Pipeline("zb-v", ranks, 2), microbatches)
    spans = simulate(schedule, equal_durations(schedule))
    assert all(spans[actions[-1]].end - spans[actions[0]].start == len(actions) for actions in schedule)


def test_an_impossible_schedule_is_refused():
    with pytest.raises(ValueError, match="cannot go on"):
        add_communication([list(reversed(actions)) for actions in training_schedule(Pipeline("1f1b", 2), 1)])


@pytest.mark.parametrize(
    ("layers", "flags", "expected"),
    [
        (8, {}, [2, 2, 2, 2]),
        (9, {}, [2, 2, 3, 2]),
        (11, {}, [3, 3, 3, 2]),
        (2, {}, [0, 1, 1, 0]),
        (
            10,
            {"account_for_embedding_in_pipeline_split": True, "account_for_loss_in_pipeline_split": True},
            [2, 3, 3, 2],
        ),
        (13, {"balance_pipeline_stages": True}, [4, 4, 4, 1]),
        (11, {"decoder_first_pipeline_num_layers": 1, "decoder_last_pipeline_num_layers": 4}, [1, 3, 3, 4]),
        (14, {"decoder_last_pipeline_num_layers": 2, "num_virtual_stages_per_pipeline_rank": 2}, [2, 2, 2, 1] * 2),
        (15, {"decoder_last_pipeline_num_layers": 0, "pipeline_schedule": "zb-v"}, [3, 2, 2, 2, 2, 2, 2, 0]),
        (8, {"num_layers_per_virtual_pipeline_stage": 1}, [1] * 8),
        (15, {"pipeline_model_parallel_layout": "Et*3|(tt|)*6,L"}, [3, 2, 2, 2, 2, 2, 2, 0]),
    ],
)
def test_layers_are_partitioned_into_stages(layers, flags, expected):
    config, is_layer = PipelineConfig(**flags), [False, *[True] * layers, False, False]
    assert not list(config.fit_problems(4, layers))
    stages = split_units(is_layer, config.layer_counts(config.shape(4, layers), layers, head_in_layers=2.9))
    assert [sum(is_layer[index] for index in stage) for stage in stages] == expected
    assert all(stages)
    assert [index for stage in stages for index in stage] == list(range(len(is_layer)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_layers_per_virtual_pipeline_stage": 2}, "does not divide 12 layers"),
        ({"num_virtual_stages_per_pipeline_rank": 4}, "leaves a stage empty"),
        ({"num_virtual_stages_per_pipeline_rank": 3, "pipeline_schedule": "zb-v"}, "puts 2 on each rank"),
        ({"num_layers_per_virtual_pipeline_stage": 1, "pipeline_schedule": "zb-h1"}, "puts 1 on each rank"),
        ({"decoder_first_pipeline_num_layers": 13}, "more layers than"),
        ({"decoder_first_pipeline_num_layers": 11}, "leaves a stage empty"),
        ({"pipeline_model_parallel_layout": "Et*4|t*4|t*4L"}, "has 3 stages"),
        ({"pipeline_model_parallel_layout": "Et|t|t|tL"}, "fewer layers than"),
        ({"pipeline_model_parallel_layout": "Et*3|t*3|t*3|t*3mL"}, "has 1 m, but --mtp-num-layers is 0"),
        ({"pipeline_model_parallel_layout": "E((t*9999)*9999)*9999L"}, "expected E"),
        ({"pipeline_schedule": "interleaved", "microbatch_group_size_per_virtual_pipeline_stage": 3}, "at least"),
    ],
)
def test_impossible_stages_are_refused(flags, message):
    config = PipelineConfig(**flags)
    [problem] = [*config.problems(), *config.fit_problems(4, 12)]
    assert message in problem
