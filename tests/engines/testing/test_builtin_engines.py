from engines.testing import EngineConformance


class TestTorch(EngineConformance):
    writer = "torch"


class TestFast(EngineConformance):
    writer = "fast"


class TestPinned(EngineConformance):
    writer = "pinned"


class TestDecoupled(EngineConformance):
    writer = "decoupled"
