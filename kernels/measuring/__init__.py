"""What the commands in kernels/ need in order to measure.

    workloads    the suite's shapes, and their targets
    floor        a lower bound on a workload's time
    candidates   the settings that the sweep tries
    rehearsal    running with no GPU, and labelling the results as such

The GPU run is a list of *stages*. A stage is a list of *jobs*, and a job is one child process.

    stages       which jobs there are, and in what order
    jobs         starting and stopping the processes
    progress     which jobs have finished, and how
    archive      the one file in which a run keeps everything
"""
