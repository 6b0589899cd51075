from collections import OrderedDict

from engines.convert.containers.pickles import Record
from engines.convert.containers.values import without_records


def test_no_record_survives_in_a_dict_in_a_list_or_as_an_attribute():
    inner, dropped = OrderedDict(kept=1, lost=Record(), many=[Record(), 2]), []
    inner.hidden = Record()
    cleaned = without_records({"inner": inner}, dropped)["inner"]
    assert (cleaned, type(cleaned), vars(cleaned)) == ({"kept": 1, "many": [None, 2]}, OrderedDict, {})
    assert dropped == ["inner/lost", "inner/many/0"]
