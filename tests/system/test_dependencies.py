"""Tests of the installation checks."""

from qfleet.system.dependencies import check_package, get_package_versions


def test_missing_package_has_install_hint_and_no_version():
    check = check_package("no_such_simulator", "make it")
    assert check.status == "failed" and check.detail.endswith("make it")
    assert check_package("numpy", "make it").status == "ok"
    assert list(get_package_versions("numpy", "no-such-simulator")) == ["numpy"]
