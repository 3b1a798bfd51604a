// Package quorum is the majority arithmetic of joint consensus.
//
// Voters stand on an old side, a new side or both. A decision needs a majority
// of each side that has members, so a plain configuration is one that leaves a
// side empty.
package quorum

import "math"

// MaxVoters is the most voters that one side can have.
const MaxVoters = 15

// Sides is the set of sides on which a member votes. A learner has none.
type Sides uint8

// The two sides of a joint configuration.
const (
	Old Sides = 1 << iota
	New
)

// A Verdict is one member's vote, or the outcome of all.
type Verdict uint8

// The verdicts.
const (
	Pending Verdict = iota
	Lost
	Won
)

// A Tally counts a vote. Add every member once, the silent ones too.
type Tally struct{ old, new count }

type count struct{ size, won, lost int }

// Add counts one member on each of its sides.
func (t *Tally) Add(s Sides, v Verdict) {
	if s&Old != 0 {
		t.old.add(v)
	}
	if s&New != 0 {
		t.new.add(v)
	}
}

// Verdict is Won when both sides are won, and Lost when either is lost.
func (t *Tally) Verdict() Verdict {
	o, n := t.old.verdict(), t.new.verdict()
	switch {
	case o == Won && n == Won:
		return Won
	case o == Lost || n == Lost:
		return Lost
	}
	return Pending
}

func (c *count) add(v Verdict) {
	c.size++
	switch v {
	case Won:
		c.won++
	case Lost:
		c.lost++
	case Pending:
	}
}

func (c *count) verdict() Verdict {
	switch {
	case c.size == 0 || c.won > c.size/2:
		return Won
	case c.size-c.lost <= c.size/2:
		return Lost
	}
	return Pending
}

// Indexes finds how far a quorum has come, in log indexes or in read rounds.
type Indexes struct{ old, new ranking }

// ranking holds one side's marks, highest first.
type ranking struct {
	size  int
	marks [MaxVoters]uint64
}

// Add records one member's mark on each of its sides.
func (m *Indexes) Add(s Sides, mark uint64) {
	if s&Old != 0 {
		m.old.add(mark)
	}
	if s&New != 0 {
		m.new.add(mark)
	}
}

// Reached returns the highest mark that a majority of each side has reached.
func (m *Indexes) Reached() uint64 {
	return min(m.old.majority(), m.new.majority())
}

func (r *ranking) add(mark uint64) {
	i := r.size
	for ; i > 0 && r.marks[i-1] < mark; i-- {
		r.marks[i] = r.marks[i-1]
	}
	r.marks[i] = mark
	r.size++
}

func (r *ranking) majority() uint64 {
	if r.size == 0 {
		return math.MaxUint64
	}
	return r.marks[r.size/2]
}
