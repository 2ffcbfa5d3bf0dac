@load ./transfer
@load ./log
@load ./reports
@load ./shunted-connections
@load ./capture
@load ./capture-loss
@load ./load

@load ./policy/main
@load ./policy/check
@load ./policy/judge

@load ./detectors/connections
@load ./detectors/ftp/wire
@load ./detectors/ftp/reported
@load ./detectors/fingerprints
@load ./detectors/threshold

@load ./manager/bridge
@load ./manager/lifecycle
@load ./manager/tracker
@load ./manager/workers
