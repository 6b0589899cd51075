"""What planning needs to know of some leaves, worked out once for as long as their forms stay the same."""

from __future__ import annotations

import math
from collections.abc import Mapping

from engines.format.regions import Region, region_of
from engines.staging.partition import Holding
from engines.state.forms import Form
from engines.state.tensors import DTYPE_NAMES


class Inventory:
    def __init__(self, forms: Mapping[str, Form]) -> None:
        self.forms, self._names = dict(forms), list(forms)
        self.holdings: list[Holding] = []
        self.positions: list[int] = []
        """Of the pieces in a capture's data, but for empty ones."""
        self.computed: list[str] = []
        self.working_copies: dict[str, int] = {}
        for name, form in forms.items():
            shape, regions = form.shape, []
            if form.computed is not None:
                self.computed.append(name)
                regions = [Region(0, count)] if (count := math.prod(shape)) else []
            for position, count, box, start in form.pieces:
                if count:
                    regions.append(region_of(shape, box, start, count))
                    self.positions.append(position)
            if form.working_copy is not None:
                self.working_copies[name] = form.working_copy
            self.holdings.append(
                Holding(name, DTYPE_NAMES[form.dtype], shape, form.first_holder, tuple(regions))
            )

    def updated(self, forms: Mapping[str, Form]) -> Inventory:
        """Itself, if it fits. That is quick to see, since the forms are mostly the very same objects."""
        return self if forms == self.forms and list(forms) == self._names else Inventory(forms)
