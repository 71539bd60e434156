import pytest

from fedveil_tasks.nephropathy.text import words_of
from support.commands import real_data
from support.hospital import examples_in, kidney_job


@pytest.mark.parametrize(
    ("note", "expected"),
    [
        ("Denies chest pain, but has OEDEMA.", {"no:chest", "no:pain", "oedema"}),
        ("No nausea or vomiting. Tired.", {"no:nausea", "no:vomiting", "tired"}),
        ("She doesn\u2019t smoke", {"no:smoke"}),
        ("Retinopathy was ruled out; itching", {"no:retinopathy", "itching"}),
        ("Cannot rule out infection", {"infection"}),
        ("No change in swelling", {"swelling"}),
        ("Mother had diabetes.", {"family:diabetes"}),
        ("<p>Seen by [**Name**] on 12.03.2020</p>", {"seen"}),
    ],
)
def test_negation_and_relatives_give_words_of_their_own(note, expected):
    assert words_of(note) == expected


def test_words_that_give_the_label_away_are_dropped(files):
    charts = files.charts("id,dkd,text\n1,1,tired. Nephropathy with CKD3; no dialysis\n2,0,Tired\n")
    first, second = examples_in(charts, kidney_job(task={"text": {}}).task).inputs.held
    assert first.any()
    assert first.equal(second)


def test_a_patients_vector_owes_nothing_to_other_patients_words(files):
    spec, own = kidney_job(task={"text": {}}).task, "id,dkd,text\n1,1,swollen ankles\n"
    alone, together = (
        examples_in(files.charts(each), spec).inputs.held[0] for each in (own, own + "2,0,aardvark ankles\n")
    )
    assert alone.equal(together)


def test_real_notes_of_many_lines_are_read(files):
    path = real_data("clinical/formats/aci_bench_notes.csv")
    notes = files.charts(path).visits.text
    assert len(notes) == 207
    assert sum(any(word.startswith("no:") for word in words_of(note)) for note in notes) > 150


def test_a_note_may_span_lines_but_stray_quotes_cannot_give_it_other_patients_rows(files):
    note = '"Seen on 3 May, tired.\n1,200 mg daily, 2 weeks\nStop."'
    assert len(files.charts(f"id,text,age\n1,{note},50\n2,well,60\n").visits) == 2
    for table in (
        'id,text,age\n1,"tired,50\n2,is 70 inches",60\n',
        'ward,id,text\nNorth Ward,1,"tired\nNorth Ward,2,is 70 inches"\n',
    ):
        assert files.charts(table).visits.text.tolist() == ["tired", 'is 70 inches"']
