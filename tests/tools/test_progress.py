from lazyllm_tools import command_line


def test_a_log_gets_each_kind_of_step_once_the_last_step_and_a_line_after_a_silence(capsys, monkeypatch):
    steps = ["Layer 0", "Checking layer 0", "Layer 1", "Layer 2, about 3 min left", "Layer 10", "Layer 11", "Layer 12"]
    seconds = [0, 1, 2, 3, 40, 41, 42]
    done = 0
    monkeypatch.setattr(command_line, "monotonic", lambda: seconds[done])
    with command_line.progress_bar() as progress:
        for done, description in enumerate(steps):
            progress(description, done, len(steps))
    lines = ["[1/7] Layer 0", "[2/7] Checking layer 0", "[5/7] Layer 10", "[7/7] Layer 12"]
    assert capsys.readouterr().err.splitlines() == lines
