"""The block manager's invariants under random operations, checked against a record of what each block holds."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from rollforge.inference.block_manager import BlockManager
from rollforge.models.kv_cache import SCRATCH_BLOCK

CAPACITY = 8
# A block's content can be any hashable. These two have equal hashes in CPython.
CONTENTS = st.lists(st.sampled_from([-1, -2]), max_size=4)


class BlockManagerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.manager = BlockManager(CAPACITY)
        self.sequences = []  # (blocks, contents)
        self.written_prefixes = {}  # by block

    def append_blocks(self, blocks, contents):
        referenced = {block for table, _ in self.sequences for block in table}
        for block in self.manager.allocate_blocks(len(contents) - len(blocks)):
            assert block not in referenced
            assert block not in blocks
            blocks.append(block)
            self.written_prefixes[block] = contents[: len(blocks)]

    @rule(contents=CONTENTS)
    def start_sequence(self, contents):
        blocks = self.manager.match_prefix(contents)
        assert [self.written_prefixes[block] for block in blocks] == [
            contents[: index + 1] for index in range(len(blocks))
        ]
        available_count = self.manager.available_count
        cost = len(contents) - len(blocks) + self.manager.count_unreferenced(blocks)
        if cost <= available_count:
            self.manager.add_references(blocks)
            self.append_blocks(blocks, contents)
            self.manager.register_prefix(blocks, contents, is_persistent=False)
            self.sequences.append((blocks, contents))
            assert self.manager.match_prefix(contents) == blocks
            assert self.manager.available_count == available_count - cost

    @precondition(lambda self: self.sequences and self.manager.available_count)
    @rule(data=st.data(), content=st.sampled_from([-1, -2]))
    def extend_sequence(self, data, content):
        blocks, contents = data.draw(st.sampled_from(self.sequences))
        contents.append(content)
        self.append_blocks(blocks, contents)

    @precondition(lambda self: self.sequences)
    @rule(data=st.data(), is_retained=st.booleans())
    def finish_sequence(self, data, is_retained):
        blocks, contents = self.sequences.pop(data.draw(st.integers(0, len(self.sequences) - 1)))
        if is_retained:
            self.manager.register_prefix(blocks, contents, is_persistent=True)
        self.manager.release_blocks(blocks)
        if is_retained:
            assert len(self.manager.match_prefix(contents)) == len(contents)

    @invariant()
    def check_block_counts(self):
        references = Counter(block for blocks, _ in self.sequences for block in blocks)
        assert SCRATCH_BLOCK not in references
        assert self.manager.available_count == CAPACITY - len(references)
        assert max(references, default=0) < self.manager.block_count <= CAPACITY + 1

    @invariant()
    def check_referenced_blocks_are_not_overwritten(self):
        for blocks, contents in self.sequences:
            for index, block in enumerate(blocks):
                assert self.written_prefixes[block] == contents[: index + 1]


TestBlockManager = BlockManagerMachine.TestCase
TestBlockManager.settings = settings(max_examples=60, stateful_step_count=40, deadline=None)


def cache_sequence(manager, contents):
    blocks = manager.match_prefix(contents)
    manager.add_references(blocks)
    blocks += manager.allocate_blocks(len(contents) - len(blocks))
    manager.register_prefix(blocks, contents, is_persistent=True)
    manager.release_blocks(blocks)


def test_eviction_takes_the_end_of_the_least_recently_used_sequence():
    manager = BlockManager(4)
    for contents in ("ab", "cd", "ab", "e"):
        cache_sequence(manager, contents)
    assert [len(manager.match_prefix(contents)) for contents in ("ab", "cd", "e")] == [2, 1, 1]


def test_prefix_that_is_not_persistent_is_forgotten_with_its_last_reference():
    manager = BlockManager(4)
    blocks = manager.allocate_blocks(2)
    manager.register_prefix(blocks, "ab", is_persistent=False)
    manager.add_references(blocks)
    manager.release_blocks(blocks)
    assert manager.match_prefix("ab") == blocks
    manager.release_blocks(blocks)
    assert manager.match_prefix("ab") == []
    assert sorted(manager.allocate_blocks(2)) == sorted(blocks)
