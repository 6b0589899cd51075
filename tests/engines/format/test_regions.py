import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.format.regions import Box, Region, bounds, boxes, region_of
from engines.state.tensors import box_view


@st.composite
def regions(draw):
    shape = tuple(draw(st.lists(st.integers(1, 5), max_size=4)))
    offsets = tuple(draw(st.integers(0, size - 1)) for size in shape)
    box = Box(
        offsets, tuple(draw(st.integers(1, size - at)) for size, at in zip(shape, offsets, strict=True))
    )
    start = draw(st.integers(0, math.prod(box.sizes) - 1))
    return shape, Region(start, draw(st.integers(start + 1, math.prod(box.sizes))), box)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(regions())
def test_a_region_its_normal_form_and_its_boxes_are_the_same_elements(case):
    shape, region = case
    whole = torch.arange(math.prod(shape)).view(shape)
    expected = box_view(whole, region.box).flatten()[region.start : region.stop].tolist()
    for form in (region, region_of(shape, region.box, region.start, region.stop - region.start)):
        parts = list(boxes(shape, form))
        assert [n for box, _ in parts for n in box_view(whole, box).flatten().tolist()] == expected
        assert len(parts) <= max(2 * len(shape) - 1, 1)
        assert bounds(shape, form) == (expected[0], expected[-1] + 1)
