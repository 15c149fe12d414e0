// The view follows an answer until the reader scrolls up or selects text, and again once they are back at the end.
import { useLayoutEffect, useRef } from "../view.js";

const NEAR_THE_END = 24;

/** Gives the `ref` and the `onScroll` of the element that scrolls. */
export function useScrolling({ run, earlier, status }) {
  const ref = useRef();
  const view = useRef({ isFollowing: true, top: 0 }).current;

  function follow() {
    const scroller = ref.current;
    const selection = getSelection();
    const isSelecting = !selection.isCollapsed && scroller?.contains(selection.anchorNode);
    const isChoosingVersion = Boolean(document.activeElement?.closest(".versions"));
    if (view.isFollowing && !isSelecting && !isChoosingVersion) scroller?.scrollTo(0, scroller.scrollHeight);
  }

  function onScroll({ currentTarget: { scrollHeight, scrollTop, clientHeight } }) {
    const isAtEnd = scrollHeight - scrollTop - clientHeight < NEAR_THE_END;
    view.isFollowing = isAtEnd || (view.isFollowing && scrollTop >= view.top);
    view.top = scrollTop;
  }

  useLayoutEffect(() => {
    if (!ref.current) return;
    const resizes = new ResizeObserver(follow);
    resizes.observe(ref.current);
    resizes.observe(ref.current.firstElementChild);
    follow();
    return () => resizes.disconnect();
  }, [status]);

  // The user's own request takes them to its answer. A turn from elsewhere leaves them where they are.
  useLayoutEffect(() => {
    view.isFollowing ||= Boolean(run?.input);
    follow();
  }, [run]);

  // What is being read stays in its place when a page comes above it. This is measured before that page is drawn.
  const fromEnd = ref.current ? ref.current.scrollHeight - ref.current.scrollTop : null;
  useLayoutEffect(() => {
    if (!view.isFollowing && ref.current) ref.current.scrollTop = ref.current.scrollHeight - fromEnd;
  }, [earlier]);

  return { ref, onScroll };
}
