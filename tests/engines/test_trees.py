from collections import Counter, deque, namedtuple

from engines.trees import DROP, map_leaves, map_paths, walk

Pair = namedtuple("Pair", "a b")
TREE = {"list": [1, (2,)], 3: Counter(x=4), "deque": deque([5], maxlen=2), "pair": Pair(6, 7), "empty": {}}


def test_a_walk_gives_each_leaf_with_its_path():
    assert dict(walk(TREE)) == {
        ("list", "0"): 1,
        ("list", "1", "0"): 2,
        (3, "x"): 4,
        ("deque", "0"): 5,
        ("pair",): Pair(6, 7),
    }
    assert dict(walk(TREE, lambda node: node is TREE))["empty",] == {}


def test_a_map_keeps_the_containers_and_leaves_the_original_alone():
    mapped = map_leaves(TREE, lambda leaf: leaf * 10 if isinstance(leaf, int) else leaf)
    assert mapped == TREE | {"list": [10, (20,)], 3: {"x": 40}, "deque": deque([50])}
    assert (type(mapped[3]), mapped["deque"].maxlen, TREE[3]["x"]) == (Counter, 2, 4)


def test_a_dropped_leaf_leaves_a_dict_and_keeps_its_place_in_a_sequence():
    mapped = map_paths({"a": [1, 2], "b": 1, "c": 2}, lambda path, leaf: DROP if leaf == 1 else path)
    assert mapped == {"a": [None, ("a", "1")], "c": ("c",)}
