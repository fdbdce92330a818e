def pytest_addoption(parser):
    parser.addoption("--whole-matrix", action="store_true", help="check every model in every variant, not a sample")
