package redis

import (
	"bytes"
	"fmt"
	"slices"
	"time"
)

const maxNameBytes = 1024

var pong = constant(func(w *writer) { w.status("PONG") })

func ping(_ *plan, args [][]byte) (reply, error) {
	switch len(args) {
	case 1:
		return pong, nil
	case 2:
		message := args[1]
		return constant(func(w *writer) { w.bulk(message) }), nil
	}
	return reply{}, wrongArity("ping")
}

func selectDB(_ *plan, args [][]byte) (reply, error) {
	switch n, ok := parseInt(args[1]); {
	case !ok:
		return reply{}, errNotInteger
	case n != 0:
		return reply{}, replyError("ERR SELECT is not allowed in cluster mode")
	}
	return okay, nil
}

func (c *conn) quit([][]byte) error {
	c.enqueue(step{reply: okay})
	c.closing = true
	return nil
}

func readMode(readOnly bool) runner {
	return func(c *conn, _ [][]byte) error {
		c.readOnly = readOnly
		c.w.ok()
		return nil
	}
}

// auth ignores the user's name, since the token alone says who is calling.
func (c *conn) auth(args [][]byte) error {
	switch {
	case len(args) > 3:
		return errSyntax
	case len(args) == 2 && !c.needsToken():
		// Clients know this text, and go on without a password.
		return replyError("ERR AUTH <password> called without any password configured for the default user. Are you sure your configuration is correct?")
	}
	if err := c.login(args[len(args)-1]); err != nil {
		return err
	}
	c.w.ok()
	return nil
}

func (c *conn) needsToken() bool { return !c.Policy.Caller("", c.from).Known() }

func (c *conn) login(token []byte) error {
	caller := c.Policy.Caller(string(token), c.from)
	if !caller.Known() {
		caller.LogRefusal("redis auth", errWrongPass)
		return errWrongPass
	}
	if c.caller = caller; c.needsToken() {
		c.token = string(token)
	}
	return nil
}

func (c *conn) hello(args [][]byte) error {
	protocol := c.protocol()
	if len(args) > 1 {
		var ok bool
		if protocol, ok = parseInt(args[1]); !ok {
			return replyError("ERR Protocol version is not an integer or out of range")
		} else if protocol != 2 && protocol != 3 {
			return replyError("NOPROTO unsupported protocol version")
		}
	}
	name := c.name
	for rest := args[min(2, len(args)):]; len(rest) > 0; {
		var err error
		switch {
		case is(rest[0], "AUTH") && len(rest) > 2:
			err, rest = c.login(rest[2]), rest[3:]
		case is(rest[0], "SETNAME") && len(rest) > 1:
			err, rest = setName(&name, rest[1]), rest[2:]
		default:
			err = replyError("ERR Syntax error in HELLO option '" + excerpt(rest[0]) + "'")
		}
		if err != nil {
			return err
		}
	}
	if !c.caller.Known() {
		return replyError("NOAUTH HELLO must be called with the client already authenticated, or with AUTH <user> <token>")
	}
	w := &c.w
	c.name, w.resp3 = name, protocol == 3
	w.pairs(7)
	w.strings("server", "redis", "version", redisVersion, "proto")
	w.integer(protocol)
	w.strings("id")
	w.integer(c.id)
	w.strings("mode", "cluster", "role", "master", "modules")
	w.array(0)
	return nil
}

func (c *conn) protocol() int64 {
	if c.w.resp3 {
		return 3
	}
	return 2
}

// setName takes only one printable word, since CLIENT INFO repeats it in a line.
func setName(name *string, to []byte) error {
	switch {
	case len(to) > maxNameBytes:
		return replyError(fmt.Sprintf("ERR the name is over the limit of %d bytes", maxNameBytes))
	case slices.ContainsFunc(to, func(b byte) bool { return b < '!' || b > '~' }):
		return replyError("ERR Client names cannot contain spaces, newlines or special characters.")
	}
	*name = string(to)
	return nil
}

func (c *conn) rename(name *string, to []byte) error {
	err := setName(name, to)
	if err == nil {
		c.w.ok()
	}
	return err
}

var clientCommands = map[string]subcommand{
	"id": {2, func(c *conn, _ [][]byte) error {
		c.w.integer(c.id)
		return nil
	}},
	"getname": {2, func(c *conn, _ [][]byte) error {
		if c.name == "" {
			c.w.null()
		} else {
			c.w.strings(c.name)
		}
		return nil
	}},
	"setname": {3, func(c *conn, args [][]byte) error { return c.rename(&c.name, args[2]) }},
	"setinfo": {4, func(c *conn, args [][]byte) error {
		switch string(bytes.ToUpper(args[2])) {
		case "LIB-NAME":
			return c.rename(&c.libName, args[3])
		case "LIB-VER":
			return c.rename(&c.libVersion, args[3])
		}
		return replyError("ERR Unrecognized option '" + excerpt(args[2]) + "'")
	}},
	"info": {2, func(c *conn, _ [][]byte) error {
		c.w.text(fmt.Sprintf("id=%d addr=%s laddr=%s name=%s age=%d db=0 resp=%d lib-name=%s lib-ver=%s\n",
			c.id, c.socket.RemoteAddr(), c.socket.LocalAddr(), c.name, time.Since(c.opened)/time.Second, c.protocol(), c.libName, c.libVersion))
		return nil
	}},
}
