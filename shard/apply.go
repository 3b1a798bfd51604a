package shard

import (
	"errors"
	"fmt"
)

// A Batcher is [CustomLogic] that gains from running several commands at once. The host
// calls ApplyBatch in place of Apply, with commands that arrived together.
type Batcher[C, R any] interface {
	// ApplyBatch returns, for each command, the result and the error that Apply would.
	ApplyBatch(commands []C, at []Stamp) ([]R, []error)
}

func (m *typed[C, R, Q, A]) Apply(commands []Command) error {
	if batcher, ok := m.CustomLogic.(Batcher[C, R]); ok {
		return m.applyBatch(batcher, commands)
	}
	for i := range commands {
		c := &commands[i]
		if t := m.transactorFor(c.Data); t != nil {
			var err error
			if c.Result, err = t.ApplyTransaction(c.Data, m.stampOf(c), m.runPart); err != nil {
				return err
			}
			continue
		}
		var command C
		if rejection, fault := m.commands.read(c.Data, &command); fault != nil {
			return fault
		} else if rejection != nil {
			if err := m.applyToFeed(c, rejection); err != nil {
				return err
			}
			continue
		}
		result, err := m.CustomLogic.Apply(command, m.stampOf(c))
		if c.Result, err = encodeOutcome(result, err, m.infallible); err != nil {
			return err
		}
	}
	return nil
}

func (m *typed[C, R, Q, A]) applyBatch(batcher Batcher[C, R], commands []Command) error {
	n := len(commands)
	accepted, values, stamps := make([]*Command, 0, n), make([]C, 0, n), make([]Stamp, 0, n)
	for i := range commands {
		c := &commands[i]
		var command C
		if rejection, fault := m.commands.read(c.Data, &command); fault != nil {
			return fault
		} else if rejection != nil {
			if err := m.applyToFeed(c, rejection); err != nil {
				return err
			}
		} else {
			accepted, values, stamps = append(accepted, c), append(values, command), append(stamps, m.stampOf(c))
		}
	}
	if len(accepted) == 0 {
		return nil
	}
	results, errs := batcher.ApplyBatch(values, stamps)
	if len(results) != len(accepted) || len(errs) != len(accepted) {
		return fmt.Errorf("ApplyBatch returned %d results and %d errors for %d commands", len(results), len(errs), len(accepted))
	}
	for i, c := range accepted {
		var err error
		if c.Result, err = encodeOutcome(results[i], errs[i], m.infallible); err != nil {
			return err
		}
	}
	return nil
}

func (m *typed[C, R, Q, A]) stampOf(c *Command) Stamp {
	at := Stamp{Index: c.Index, Time: c.Time, AppVersion: c.AppVersion}
	if !m.keepsStamps {
		at.Number = c.Number
	}
	return at
}

// encodeOutcome makes the reply to a command or a query. It returns an error only if
// that is no rejection.
func encodeOutcome[T any](value T, err error, infallible bool) ([]byte, error) {
	switch {
	case err == nil:
		return encodeValue(&value), nil
	case infallible || errors.Is(err, ErrRejected):
		return encodeRejection(err), nil
	}
	return nil, err
}
