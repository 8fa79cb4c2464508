import pytest

from lit_rotinv.datasets.class_files import read_class_table
from lit_rotinv.datasets.classes import ClassTable
from lit_rotinv.errors import InputError


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "name,r,g,b\nno,0,17,34\nbâti,60,16,152"),
        (
            "a.csv",
            "\ufeffMy classes;\r\n;\r\n Class ;Color\r\nno;#001122\r\n;\r\nbâti ; 3c1098\r\n",
        ),
        ("a.yaml", "no: '#001122'\nbâti: [60, 16, 152]"),
        ("a.yml", "classes:\n- {name: no, color: 001122}\n- {name: bâti, color: '#3C1098'}"),
    ],
)
def test_color_table_formats(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_class_table(tmp_path / name) == ClassTable(
        ["no", "bâti"], [(0, 17, 34), (60, 16, 152)]
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", b"road: #6EC1E4\nwater: #E2A929", "quote"),
        ("a.csv", b"name,value\nb\xe2ti,0\nwater,1", "CSV UTF-8"),
        ("a.csv", b"name,value\nroad,1\nwater,1", "distinct value"),
        ("a.csv", b"name,value\nroad\0,0\nwater,1", "control character"),
    ],
)
def test_invalid_class_tables_are_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_class_table(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("a.csv", "value,name,id\n10,ground,1\n20,roof,2", [10, 20]),
        ("a.csv", "id,name,value\n1,ground,10\n2,roof,20", [10, 20]),
        (
            "a.yaml",
            "- {value: 10, name: ground, id: 1}\n- {id: 2, name: roof, value: 20}",
            [10, 20],
        ),
        ("_classes.csv", "Pixel Value, Class\n0, ground\n1, roof\n", [0, 1]),
        ("labels.txt", "__ignore__\nground\nroof\n", [0, 1]),
        ("labelmap.txt", "# label:color_rgb:parts:actions\nground:0,0,0::\nroof:9,8,7::", [0, 1]),
        ("a.json", '{"3": "ground", "7": "roof"}', [3, 7]),
    ],
)
def test_value_table_formats(tmp_path, name, text, values):
    (tmp_path / name).write_text(text)
    table = read_class_table(tmp_path / name)
    assert (table.names, table.values) == (["ground", "roof"], values)
