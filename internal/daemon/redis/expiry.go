package redis

import (
	"bytes"
	"math"
	"time"

	"github.com/rafthost/raft-host/kv/ops"
)

// A unit is how a command counts time.
type unit struct {
	mode   ops.ExpiryMode
	millis int64
}

var (
	seconds, millis         = unit{ops.Relative, 1000}, unit{ops.Relative, 1}
	unixSeconds, unixMillis = unit{ops.Absolute, 1000}, unit{ops.Absolute, 1}

	unitOptions = map[string]unit{"ex": seconds, "px": millis, "exat": unixSeconds, "pxat": unixMillis}
)

func invalidExpiry(command []byte) error {
	return replyError("ERR invalid expire time in '" + string(bytes.ToLower(command)) + "' command")
}

func (u unit) expiry(command, text []byte) (ops.Expiry, error) {
	n, ok := parseInt(text)
	switch {
	case !ok:
		return ops.Expiry{}, errNotInteger
	case n > math.MaxInt64/u.millis || n < math.MinInt64/u.millis,
		u.mode == ops.Relative && n*u.millis > math.MaxInt64-time.Now().UnixMilli():
		return ops.Expiry{}, invalidExpiry(command)
	}
	return ops.Expiry{Mode: u.mode, Millis: n * u.millis}, nil
}

// future is expiry for the commands that take only a positive time.
func (u unit) future(command, text []byte) (ops.Expiry, error) {
	e, err := u.expiry(command, text)
	if err == nil && e.Millis <= 0 {
		err = invalidExpiry(command)
	}
	return e, err
}

// A lifetime is the options on expiry of SET or GETEX. One may be repeated, but
// they cannot be mixed.
type lifetime struct {
	unit unit
	time []byte
	// bare is the option without a time: KEEPTTL or PERSIST.
	bare bool
}

// parse takes one option, and returns how many words that was: none if it is wrong.
func (l *lifetime) parse(words [][]byte, bare string) int {
	u, timed := lookup(unitOptions, words[0])
	switch {
	case timed && len(words) > 1 && !l.bare && (l.unit == unit{} || l.unit == u):
		l.unit, l.time = u, words[1]
		return 2
	case is(words[0], bare) && l.unit == unit{}:
		l.bare = true
		return 1
	}
	return 0
}

func (l *lifetime) expiry(command []byte, bare ops.ExpiryMode) (ops.Expiry, error) {
	switch {
	case l.bare:
		return ops.Expiry{Mode: bare}, nil
	case l.unit == unit{}:
		return ops.Expiry{}, nil
	}
	return l.unit.future(command, l.time)
}

var expireOptions = map[string]ops.Condition{"nx": ops.IfNoExpiry, "xx": ops.IfExpiry, "gt": ops.IfLater, "lt": ops.IfEarlier}

func expire(u unit) planner {
	return func(p *plan, args [][]byte) (reply, error) {
		var when ops.Condition
		for _, word := range args[3:] {
			condition, known := lookup(expireOptions, word)
			if !known {
				return reply{}, replyError("ERR Unsupported option " + excerpt(word))
			}
			when |= condition
		}
		switch {
		case when&ops.IfNoExpiry != 0 && when != ops.IfNoExpiry:
			return reply{}, replyError("ERR NX and XX, GT or LT options at the same time are not compatible")
		case when&ops.IfLater != 0 && when&ops.IfEarlier != 0:
			return reply{}, replyError("ERR GT and LT options at the same time are not compatible")
		}
		expiry, err := u.expiry(args[0], args[2])
		if err == nil {
			p.add(ops.Op{Kind: ops.Expire, Key: args[1], If: when, Expiry: expiry})
		}
		return changed, err
	}
}

// expiryIn is the reply of the TTL family, rounded to the nearest unit.
func expiryIn(u unit) reply {
	return reply{write: func(w *writer, results []ops.Result, now int64) {
		if u.mode == ops.Absolute {
			now = 0
		}
		switch r := &results[0]; {
		case !r.Found:
			w.integer(-2)
		case r.Expires == 0:
			w.integer(-1)
		default:
			w.integer(int64((uint64(max(r.Expires-now, 0)) + uint64(u.millis/2)) / uint64(u.millis)))
		}
	}}
}
