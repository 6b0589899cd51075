from engines.testing import EngineConformance


class TestNebula(EngineConformance):
    writer = "nebula"

    def options(self, folder):
        return {"local_path": folder / "tier"}
