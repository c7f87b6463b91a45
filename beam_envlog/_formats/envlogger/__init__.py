"""EnvLogger's log folders. Private."""

from beam_envlog._formats._format import Format

FORMAT = Format("envlogger", ("steps.riegeli", "*.riegeli"), ".envlogger._log:LogReader")
