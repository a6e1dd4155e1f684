"""`cuda_graph: true` in a dry run on the CPU."""

import pytest
from fast_path_gans import R1, D, G, Toy, assert_same, batches, fit, fit_plainly
from torch import nn

from gan_zero import ScheduleError


def test_collectives_inside_a_graph_are_refused_before_training(ranks):
    def check():
        module = nn.SyncBatchNorm.convert_sync_batchnorm(Toy([G], cuda_graph=True))
        with pytest.raises(ScheduleError, match=r'"generator" can.t use `cuda_graph` with synchronised batch norm'):
            fit(module, batches([8]))

    ranks(2).run(check)


def test_without_a_gpu_the_phase_runs_eagerly(ranks):
    def check():
        data = batches([8] * 5)
        assert_same(fit(Toy([D, R1, G], cuda_graph=True), data)[0], fit_plainly(Toy([D, R1, G]), data))

    ranks(1).run(check)
