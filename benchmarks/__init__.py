"""Speed and memory of hotgrad beside its peers. Run them with `pytest --benchmark`."""
