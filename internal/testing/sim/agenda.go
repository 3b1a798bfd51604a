package sim

import "time"

// An event is something that is to happen. If it has a process, it happens in that process.
type event struct {
	run     func()
	process *process
}

// An agenda holds events, by time and then in the order they were added. A run spends
// much of its time here, so the heap has no pointers for the collector to follow.
type agenda struct {
	heap   []appointment
	events []event
	free   []int // the places in events that are unused
	serial uint64
}

type appointment struct {
	at     time.Duration
	serial uint64
	event  int
}

func (a appointment) precedes(b appointment) bool {
	return a.at < b.at || a.at == b.at && a.serial < b.serial
}

func (a *agenda) due(by time.Duration) bool { return len(a.heap) > 0 && a.heap[0].at <= by }

func (a *agenda) add(at time.Duration, e event) {
	a.serial++
	added := appointment{at, a.serial, len(a.events)}
	if n := len(a.free); n > 0 {
		added.event, a.free = a.free[n-1], a.free[:n-1]
		a.events[added.event] = e
	} else {
		a.events = append(a.events, e)
	}
	i := len(a.heap)
	for a.heap = append(a.heap, added); i > 0 && added.precedes(a.heap[(i-1)/2]); i = (i - 1) / 2 {
		a.heap[i] = a.heap[(i-1)/2]
	}
	a.heap[i] = added
}

func (a *agenda) take() (time.Duration, event) {
	n := len(a.heap) - 1
	first, last, i := a.heap[0], a.heap[n], 0
	for child := 1; child < n; child = 2*i + 1 {
		if child+1 < n && a.heap[child+1].precedes(a.heap[child]) {
			child++
		}
		if last.precedes(a.heap[child]) {
			break
		}
		a.heap[i], i = a.heap[child], child
	}
	a.heap[i] = last
	a.heap, a.free = a.heap[:n], append(a.free, first.event)
	return first.at, a.events[first.event]
}
