import json

import pytest

from xpu_safe.xpu import settings

SAVED = {"XPUSafe.Guard": "on", "XPUSafe.RepairSelector": False, "XPUSafe.MemoryShare": 60, "Comfy.Locale": "中文"}


def save(folder, data):
    (folder / "default").mkdir()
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


def test_no_file_is_no_fault(tmp_path, caplog):
    assert settings.load(tmp_path) == settings.Settings("auto", True, 100)
    assert not caplog.text
