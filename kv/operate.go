package kv

import (
	"math"
	"slices"
	"strconv"

	"github.com/rafthost/raft-host/kv/ops"
)

// operate runs one operation. One that is refused changes nothing.
func (x *execution) operate(o *ops.Op) (r ops.Result, err error) {
	var c txnRecord
	if o.Kind == ops.Stat && !o.Return {
		c, err = x.stat(o.Key)
	} else if !isBlindPut(o) {
		c, err = x.load(o.Key, needsValue(o))
	}
	if err != nil {
		return r, err
	}
	r.Found = c.version != 0
	switch {
	case o.Kind == ops.GetRange:
		r.Value = substring(c.value, o.N, o.End)
	case o.Kind == ops.Get || o.Return:
		r.Value = c.value
	}
	expires, ok := x.expiry(o, &c)
	x.broken = !ok || x.broken && o.If&ops.IfChained != 0 || !allows(o.If&^ops.IfChained, &c, expires)
	if !ok {
		return ops.Result{Err: ops.ErrInvalidExpiry}, nil
	}
	before := c.value
	if o.Kind == ops.Copy && !x.broken {
		r.Changed, err = x.copyFrom(o, &c)
	} else if o.Kind.Writes() && !x.broken {
		if r.Changed, r.Err = x.modify(o, &c, expires); r.Err != 0 {
			return ops.Result{Err: r.Err}, nil
		}
	}
	r.Version, r.Expires, r.N = c.version, c.expires, int64(c.size)
	switch o.Kind {
	case ops.Increment:
		r.N, _ = parseInteger(c.value)
	case ops.SetBit, ops.ClearBit:
		r.N = bitAt(before, o.N)
	case ops.IncrementFloat:
		if !o.Return {
			r.Value = c.value
		}
	case ops.Watch:
		var token uint64
		token, err = x.token(o.Key, &c)
		r.N = int64(token)
	default:
	}
	return r, err
}

// isBlindPut reports whether an operation writes its key without reading it.
func isBlindPut(o *ops.Op) bool {
	return o.Kind == ops.Put && o.If == 0 && !o.Return && o.Expiry.Mode == ops.Never
}

func needsValue(o *ops.Op) bool {
	return o.Return || o.Kind != ops.Stat && o.Kind != ops.Watch && o.Kind != ops.Put && o.Kind != ops.Delete && o.Kind != ops.Copy
}

func (x *execution) modify(o *ops.Op, c *txnRecord, expires int64) (changed bool, refusal ops.Refusal) {
	value, owned := c.value, true
	switch o.Kind {
	case ops.Put:
		value, owned = o.Value, false
	case ops.Delete:
		if c.version == 0 {
			return false, 0
		}
	case ops.Expire, ops.Renew:
		if c.version == 0 || o.Expiry.Mode <= ops.Keep && expires == c.expires {
			return false, 0
		}
		owned = c.owned
	case ops.Increment:
		value, refusal = increment(c, o.N)
	case ops.Append:
		value, refusal = overwrite(c.value, int64(len(c.value)), o.Value)
	case ops.SetRange:
		if len(o.Value) == 0 {
			return false, 0
		}
		value, refusal = overwrite(c.value, o.N, o.Value)
	case ops.SetBit, ops.ClearBit:
		if value, refusal = withBit(c.value, o.N, o.Kind == ops.SetBit); refusal == 0 && slices.Equal(value, c.value) {
			return false, 0
		}
	case ops.IncrementFloat:
		value, refusal = x.incrementFloat(c, o.Value)
	default:
		refusal = ops.ErrInvalid
	}
	if refusal != 0 {
		return false, refusal
	}
	c.value, c.owned, c.expires = value, owned, expires
	x.store(o, c, o.Kind != ops.Delete && !c.expiredBy(x.time))
	return true, 0
}

// expiry returns what the key's expiry would be after the operation. One at or
// before the epoch is negative, since zero means none.
func (x *execution) expiry(o *ops.Op, c *txnRecord) (expires int64, ok bool) {
	expires = o.Expiry.Millis
	switch {
	case o.Kind != ops.Put && o.Kind != ops.Expire && o.Kind != ops.Renew || o.Expiry.Mode == ops.Keep:
		return c.expires, true
	case o.Expiry.Mode == ops.Never:
		return 0, true
	case o.Expiry.Mode == ops.Relative:
		if expires, ok = add(x.time, expires); !ok {
			return 0, false
		}
	}
	if expires == 0 {
		expires = -1
	}
	return expires, true
}

func allows(wanted ops.Condition, c *txnRecord, expires int64) bool {
	holds := ops.IfPresent
	if c.version == 0 {
		holds = ops.IfAbsent
	}
	if c.expires == 0 {
		holds |= ops.IfNoExpiry
	} else {
		holds |= ops.IfExpiry
	}
	switch {
	case expires == c.expires:
	case expires == 0 || c.expires != 0 && expires > c.expires:
		holds |= ops.IfLater
	default:
		holds |= ops.IfEarlier
	}
	return wanted&^holds == 0
}

func add(a, b int64) (sum int64, ok bool) {
	return a + b, b >= 0 && a <= math.MaxInt64-b || b < 0 && a >= math.MinInt64-b
}

func increment(c *txnRecord, by int64) ([]byte, ops.Refusal) {
	n, ok := parseInteger(c.value)
	if !ok && c.version != 0 {
		return nil, ops.ErrNotInteger
	}
	if n, ok = add(n, by); !ok {
		return nil, ops.ErrOverflow
	}
	return strconv.AppendInt(nil, n, 10), 0
}

// parseInteger accepts only what an increment could have written, as Redis does.
func parseInteger(value []byte) (int64, bool) {
	var shortest [len("-9223372036854775808")]byte
	if len(value) == 0 || len(value) > len(shortest) {
		return 0, false
	}
	n, err := strconv.ParseInt(string(value), 10, 64)
	if err != nil || !slices.Equal(value, strconv.AppendInt(shortest[:0], n, 10)) {
		return 0, false
	}
	return n, true
}

// overwrite returns a copy of value with data at the offset.
func overwrite(value []byte, offset int64, data []byte) ([]byte, ops.Refusal) {
	if offset > int64(ops.MaxValueBytes-len(data)) {
		return nil, ops.ErrValueTooLarge
	}
	result := make([]byte, max(len(value), int(offset)+len(data)))
	copy(result, value)
	copy(result[offset:], data)
	return result, 0
}

// substring follows Redis, which moves a position before the start to the start.
func substring(value []byte, start, end int64) []byte {
	if start < 0 && end < 0 && start > end {
		return nil
	}
	size := int64(len(value))
	if start < 0 {
		start = max(size+start, 0)
	}
	if end < 0 {
		end = max(size+end, 0)
	}
	if end = min(end, size-1); start > end {
		return nil
	}
	return value[start : end+1]
}
