"""The fence's module shows where every refusal is decided."""

import re
from pathlib import Path

import backstay
from backstay import RefusalCode
from backstay.core import fence


def test_each_code_is_given_by_the_fence_or_explained_in_its_docstring():
    source = Path(fence.__file__).read_text()
    assert [code for code in RefusalCode.__members__ if not re.search(rf"(RefusalCode\.|`){code}\b", source)] == []


def test_the_docstring_names_only_modules_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", fence.__doc__)
    assert named
    assert [path for path in named if not (Path(backstay.__file__).parent / path).is_file()] == []
