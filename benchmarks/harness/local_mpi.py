"""Starting MPI ranks on this machine, for the benchmarks and the tests."""

import sys

# Open MPI keeps to shared memory and loopback, and may run as root on few cores.
LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "PRTE_MCA_oob_tcp_if_include": "lo",
    "PMIX_MCA_ptl_base_if_include": "lo",
}


def launcher(ranks):
    """The start of a command that runs Python on that many ranks."""
    return ["mpiexec", "-n", str(ranks), "--oversubscribe", "--bind-to", "none", sys.executable]
