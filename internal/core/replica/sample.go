package replica

import "github.com/rafthost/raft-host/internal/core/telemetry"

// Calls yields the calls into state machines that are running now, and for which a request
// may be waiting. Yield must be quick.
func (d *Watchdog) Calls(yield func(telemetry.MachineCall) bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, w := range d.monitors {
		machine, state := w.machine.Load(), w.state.Load()
		if in := method(state); machine != nil && in != noMethod && (!methods[in].concurrent || in == methodQueryView) &&
			!yield(telemetry.MachineCall{Shard: machine.info.ID, Method: methods[in].name, Number: state}) {
			return
		}
	}
}
