package redis

import (
	"math/bits"

	"github.com/rafthost/raft-host/kv/ops"
)

// Bits count from the highest of a value's first byte.

func parseBitOffset(word []byte) (int64, error) {
	offset, ok := parseInt(word)
	if !ok || offset < 0 || offset/8 >= ops.MaxValueBytes {
		return 0, replyError("ERR bit offset is not an integer or out of range")
	}
	return offset, nil
}

func setBit(p *plan, args [][]byte) (reply, error) {
	offset, err := parseBitOffset(args[2])
	if err != nil {
		return reply{}, err
	}
	o := ops.Op{Kind: ops.SetBit, Key: args[1], N: offset}
	if is(args[3], "0") {
		o.Kind = ops.ClearBit
	} else if !is(args[3], "1") {
		return reply{}, replyError("ERR bit is not an integer or out of range")
	}
	p.add(o)
	return number, nil
}

func getBit(p *plan, args [][]byte) (reply, error) {
	offset, err := parseBitOffset(args[2])
	if err != nil {
		return reply{}, err
	}
	p.add(ops.Op{Kind: ops.GetRange, Key: args[1], N: offset / 8, End: offset / 8})
	return fromLast(func(w *writer, r *ops.Result) { w.flag(len(r.Value) == 1 && r.Value[0]<<(offset%8) >= 0x80) }), nil
}

func bitCount(p *plan, args [][]byte) (reply, error) {
	start, end, inBits, err := parseBitRange(args[2:])
	switch {
	case err != nil: // Redis looks for the key before it looks at the range.
		p.add(ops.Op{Kind: ops.Stat, Key: args[1]})
		return fromLast(func(w *writer, r *ops.Result) {
			if r.Found {
				w.fail(err)
			} else {
				w.integer(0)
			}
		}), nil
	case inBits:
		p.add(ops.Op{Kind: ops.Get, Key: args[1]})
	default:
		p.add(ops.Op{Kind: ops.GetRange, Key: args[1], N: start, End: end})
		start, end = 0, -1
	}
	return fromLast(func(w *writer, r *ops.Result) { w.integer(countBits(r.Value, start, end)) }), nil
}

func parseBitRange(words [][]byte) (start, end int64, inBits bool, err error) {
	if len(words) == 0 {
		return 0, -1, false, nil
	} else if len(words) == 1 || len(words) > 3 {
		return 0, 0, false, errSyntax
	}
	start, startOK := parseInt(words[0])
	end, endOK := parseInt(words[1])
	if !startOK || !endOK {
		return 0, 0, false, errNotInteger
	}
	if start < 0 && end < 0 && start > end { // empty in either unit, so Redis does not look at that
		return start, end, false, nil
	}
	if len(words) == 3 {
		if inBits = is(words[2], "BIT"); !inBits && !is(words[2], "BYTE") {
			return 0, 0, false, errSyntax
		}
	}
	return start, end, inBits, nil
}

// countBits counts the ones from bit start to bit end, either of which may count
// back from the value's end.
func countBits(value []byte, start, end int64) int64 {
	size := 8 * int64(len(value))
	if start < 0 {
		start = max(size+start, 0)
	}
	if end < 0 {
		end = max(size+end, 0)
	}
	if end = min(end, size-1); start > end {
		return 0
	}
	ones := -bits.OnesCount8(value[start/8]>>(8-start%8)) - bits.OnesCount8(value[end/8]<<(end%8+1))
	for _, b := range value[start/8 : end/8+1] {
		ones += bits.OnesCount8(b)
	}
	return int64(ones)
}
