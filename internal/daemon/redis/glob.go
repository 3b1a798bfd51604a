package redis

import "bytes"

// literalPrefix returns what every key that matches a pattern starts with.
func literalPrefix(pattern []byte) []byte {
	if i := bytes.IndexAny(pattern, `*?[\`); i >= 0 {
		return pattern[:i]
	}
	return pattern
}

// matches applies a Redis pattern. It goes back only to the latest star, so its
// time is at most the product of the lengths.
func matches(pattern, key []byte) bool {
	var afterStar, starKey []byte
	starred := false
	for len(key) > 0 {
		if len(pattern) > 0 && pattern[0] == '*' {
			pattern = pattern[1:]
			afterStar, starKey, starred = pattern, key, true
		} else if rest, ok := matchByte(pattern, key[0]); ok {
			pattern, key = rest, key[1:]
		} else if starred {
			starKey = starKey[1:]
			pattern, key = afterStar, starKey
		} else {
			return false
		}
	}
	return len(bytes.TrimLeft(pattern, "*")) == 0
}

// matchByte tests a byte against the pattern's first element, which is not a star.
func matchByte(pattern []byte, b byte) (rest []byte, ok bool) {
	switch {
	case len(pattern) == 0:
		return nil, false
	case pattern[0] == '[':
		return matchClass(pattern[1:], b)
	case pattern[0] == '\\' && len(pattern) > 1:
		return pattern[2:], pattern[1] == b
	}
	return pattern[1:], pattern[0] == '?' || pattern[0] == b
}

// matchClass takes what follows a '['. The pattern's end closes a class too.
func matchClass(class []byte, b byte) (rest []byte, ok bool) {
	class, negated := bytes.CutPrefix(class, []byte("^"))
	for len(class) > 0 {
		low, high, size := class[0], class[0], 1
		switch {
		case low == '\\' && len(class) > 1:
			low, high, size = class[1], class[1], 2
		case low == ']':
			return class[1:], ok != negated
		case len(class) > 2 && class[1] == '-':
			low, high, size = min(low, class[2]), max(low, class[2]), 3
		}
		ok, class = ok || low <= b && b <= high, class[size:]
	}
	return nil, ok != negated
}
