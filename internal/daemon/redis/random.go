package redis

import (
	"context"
	"math/rand/v2"
	"slices"

	"github.com/rafthost/raft-host/kv/ops"
)

// randomChoices bounds the keys among which RANDOMKEY chooses in the end.
const randomChoices = 1000

// randomKey goes round the slots from a random one, in ever wider runs so that a
// sparse store takes few rounds, and chooses within the first run that has keys.
func (c *conn) randomKey(ctx context.Context, _ [][]byte) error {
	scope, err := c.scope()
	if err != nil {
		return err
	}
	width := 1
	for _, r := range fromRandomSlot(scope) {
		for slot := r.first; slot <= r.last; slot, width = slot+width, min(8*width, ops.Slots) {
			scan := ops.Scan{Bare: true, Limit: randomChoices, FirstSlot: slot, SlotCount: min(width, r.last+1-slot)}
			for more := true; more; {
				page, err := c.Store.Scan(ctx, scan)
				if err != nil {
					return err
				}
				if more = scan.Advance(page); len(page.Entries) > 0 {
					c.w.bulk(page.Entries[rand.N(len(page.Entries))].Key)
					return nil
				}
			}
		}
	}
	c.w.null()
	return nil
}

// fromRandomSlot returns the same slots, starting at a random one and wrapping round.
func fromRandomSlot(scope []slotRange) []slotRange {
	if len(scope) == 0 {
		return nil
	}
	i := rand.N(len(scope))
	r := scope[i]
	start := r.first + rand.N(r.last+1-r.first)
	return slices.Concat([]slotRange{{start, r.last}}, scope[i+1:], scope[:i], []slotRange{{r.first, start - 1}})
}
