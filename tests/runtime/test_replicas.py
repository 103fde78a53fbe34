import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import random_prompt
from tests.servers import replica_ids, running, wait_for


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two replicas need two cores")
def test_service_goes_on_when_a_replica_is_killed(bundle, llm, tmp_path):
    with running(bundle, tmp_path, "--replicas", "2", "--threads", "1") as server, ThreadPoolExecutor(4) as pool:
        client, first = server.client(max_retries=2), replica_ids(server)

        def ask(seed):
            if seed == 12:
                os.kill(first[0], signal.SIGKILL)
            asked = {"model": server.model, "prompt": random_prompt(30, seed), "temperature": 0, "max_tokens": 40}
            return client.completions.create(**asked, extra_body={"policy": "paper"}).choices[0].text

        assert [os.getpriority(os.PRIO_PROCESS, each) for each in first] == [os.nice(0)] * 2
        expected = [llm.generate(random_prompt(30, seed), 40, "paper").text for seed in range(40)]
        assert list(pool.map(ask, range(40))) == expected
        wait_for(lambda: len(set(replica_ids(server)) - {first[0]}) == 2)
        assert server.fetch("/v1/completions", b"{")[0] == 400
        left = replica_ids(server)
    assert server.process.returncode == 0
    wait_for(lambda: not any(os.path.exists(f"/proc/{each}/cwd") for each in left))  # noqa: PTH110
