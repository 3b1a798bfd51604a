// Package swarm is what the simulators share: a mix of choices that differs from
// seed to seed, and a count of the rare states that the seeds reach.
package swarm

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
)

// Pick returns one of the options.
func Pick[T any](r *rand.Rand, options ...T) T { return options[r.IntN(len(options))] }

// A Choice is something that a run may do, and how often relative to the others.
type Choice[T any] struct {
	Name   string
	Weight int
	Do     T
}

// A Mix is one run's weights for a set of choices. Each run leaves some out and
// favours others, which is known as swarm testing: a history that needs one fault
// several times, or that another fault would undo, is rare in an even mix.
type Mix[T any] struct {
	choices []Choice[T]
	total   int
}

// NewMix draws a mix that has at least one of the choices.
func NewMix[T any](r *rand.Rand, all []Choice[T]) (m Mix[T]) {
	for absent := Pick(r, 0.2, 0.7); m.total == 0; {
		for _, c := range all {
			if c.Weight *= Pick(r, 1, 1, 4); r.Float64() >= absent {
				m.add(c)
			}
		}
	}
	return m
}

func (m *Mix[T]) add(c Choice[T]) { m.choices, m.total = append(m.choices, c), m.total+c.Weight }

// Favour adds a choice that weighs as much as all the others together.
func (m *Mix[T]) Favour(name string, do T) { m.add(Choice[T]{name, m.total, do}) }

// Draw returns a choice by its weight.
func (m Mix[T]) Draw(r *rand.Rand) Choice[T] {
	i := 0
	for n := r.IntN(m.total); n >= m.choices[i].Weight; i++ {
		n -= m.choices[i].Weight
	}
	return m.choices[i]
}

// String lists the choices with their weights.
func (m Mix[T]) String() string {
	var parts []string
	for _, c := range m.choices {
		parts = append(parts, fmt.Sprint(c.Name, " ", c.Weight))
	}
	return strings.Join(parts, ", ")
}

// A Tally counts how often the runs reached each state. The zero value is ready for use.
type Tally[S ~string] struct {
	runs      int
	times, in map[S]int
}

// Add counts one run.
func (y *Tally[S]) Add(reached map[S]int) {
	if y.runs++; y.runs == 1 {
		y.times, y.in = map[S]int{}, map[S]int{}
	}
	for state, n := range reached {
		y.times[state], y.in[state] = y.times[state]+n, y.in[state]+1
	}
}

// Report logs the count of each state, and returns those that no run reached.
func (y *Tally[S]) Report(t testing.TB, states []S) (missed []S) {
	t.Helper()
	for _, state := range states {
		t.Logf("%-55s %9d times, in %d of %d seeds", state, y.times[state], y.in[state], y.runs)
		if y.times[state] == 0 {
			missed = append(missed, state)
		}
	}
	return missed
}
