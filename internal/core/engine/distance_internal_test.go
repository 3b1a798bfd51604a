package engine

import (
	"testing"
	"time"
)

func TestABusyHostIsNotTakenForADistantOne(t *testing.T) {
	var d distance
	for i, step := range []struct {
		beats     int
		roundTrip time.Duration
		long      bool
		becomings int
	}{
		{firstSlowBeats - 1, longRoundTrip, false, 0},
		{3, longRoundTrip, true, 1},
		{1, -time.Hour, true, 0},
		{1, time.Millisecond, false, 0},
		{laterSlowBeats - 1, time.Second, false, 0},
		{1, time.Millisecond, false, 0},
		{laterSlowBeats - 1, time.Second, false, 0},
		{3, time.Second, true, 1},
	} {
		becomings := 0
		for range step.beats {
			if d.sample(step.roundTrip) {
				becomings++
			}
		}
		if d.long.Load() != step.long || becomings != step.becomings {
			t.Fatalf("step %d, %+v: long is %v, and became so %d times", i, step, d.long.Load(), becomings)
		}
	}
}
