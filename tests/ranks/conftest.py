from support.runs import only_the_cpu  # noqa: F401 (a fixture that every test here uses)
