package multishard

import "slices"

// maxSequences is part of the replicated rules.
const maxSequences = 64

// sequences are the pipelines of which a write has been refused with [ErrLocked].
type sequences struct {
	stalled []uint64
	// Every sequence up to stalledFloor counts as stalled, which is how older ones are forgotten.
	stalledFloor uint64
}

func (s *sequences) clone() sequences { return sequences{slices.Clone(s.stalled), s.stalledFloor} }

// Stall keeps a pipeline of writes in order when one of them meets a lock. Give the pipeline a
// number, such as the time, that is above those of earlier ones. Call Stall when you refuse one of
// its writes, and refuse the rest while [Participant.Stalled] holds. Their caller then sends them
// again, one at a time and with no number.
func (p *Participant) Stall(sequence uint64) {
	if sequence == 0 || p.Stalled(sequence) {
		return
	}
	if p.stalled = append(p.stalled, sequence); len(p.stalled) > maxSequences {
		p.stalledFloor, p.stalled = max(p.stalledFloor, p.stalled[0]), slices.Delete(p.stalled, 0, 1)
	}
	p.unsaved.note(headName)
}

// Stalled reports whether a write of the pipeline may have been refused.
func (p *Participant) Stalled(sequence uint64) bool {
	return p != nil && sequence != 0 && (sequence <= p.stalledFloor || slices.Contains(p.stalled, sequence))
}

// StalledUpTo returns the number that a new pipeline must pass, or else all its writes are refused.
func (p *Participant) StalledUpTo() uint64 { return p.stalledFloor }
