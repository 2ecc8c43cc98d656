import json

import pytest

from xpu_safe.xpu import settings

SAVED = {"XPUSafe.Guard": "on", "XPUSafe.RepairSelector": False, "XPUSafe.MemoryShare": 60, "Comfy.Locale": "中文"}


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    settings._warn_once.cache_clear()


def save(folder, data):
    (folder / "default").mkdir(exist_ok=True)
    (folder / "default" / "comfy.settings.json").write_bytes(data)
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_options_are_read_however_an_editor_saved_them(tmp_path, encoding):
    folder = save(tmp_path, json.dumps(SAVED, ensure_ascii=False).encode(encoding))
    assert settings.load(folder) == settings.Settings("on", False, 60)


def test_variables_override_saved_options_as_cmd_leaves_them(tmp_path, monkeypatch):
    for name, value in {"GUARD": '"OFF"', "REPAIR_SELECTOR": "on ", "MEMORY_SHARE": "75%"}.items():
        monkeypatch.setenv(f"XPU_SAFE_{name}", value)
    assert settings.load(save(tmp_path, json.dumps(SAVED).encode())) == settings.Settings("off", True, 75)


@pytest.mark.parametrize(
    ("content", "named"), [(b'{"XPUSafe.MemoryShare": 0.5}', "from 10 to 100"), (b'{"XPUSafe.Gu', "cannot be read")]
)
def test_a_bad_value_or_file_is_named_and_the_defaults_stand(tmp_path, caplog, content, named):
    assert settings.load(save(tmp_path, content)) == settings.Settings()
    assert named in caplog.text


@pytest.mark.parametrize("content", [b"", b'{"XPUSafe.Gu', b"[1]", b'{"XPUSafe.Guard": "of"}'])
def test_a_half_written_file_or_a_slip_keeps_the_last_good_value_with_one_warning(tmp_path, caplog, content):
    assert settings.load(save(tmp_path, b'{"XPUSafe.Guard": "off"}')).guard == "off"
    save(tmp_path, content)
    assert [settings.load(tmp_path).guard for _ in range(3)] == ["off"] * 3
    settings._last_good.clear()  # as after a restart
    assert settings.load(tmp_path).guard == "off"
    assert len(caplog.records) == 1
    assert settings.load(save(tmp_path, b"{}")).guard == "auto"


def test_a_mistyped_variable_warns_once_and_the_setting_stands(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("XPU_SAFE_GUARD", "offf")
    assert {settings.load(save(tmp_path, json.dumps(SAVED).encode())).guard for _ in range(3)} == {"on"}
    assert len(caplog.records) == 1


def test_no_file_is_no_fault(tmp_path, caplog):
    assert settings.load(tmp_path) == settings.Settings("auto", True, 100)
    assert not caplog.text
